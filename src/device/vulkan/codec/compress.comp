// Compresses pages into LZ4 blocks, one work-group each.
//
// A match is sought for every position at once. That gives each position a successor, the end of its
// match or the next byte, and the block is the chain of successors from position 0. Only following
// that chain is serial, and it takes one step for a whole segment. The same page always gives the
// same block.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint MAX_BLOCK = 3840;
// LZ4 wants no match to start in a block's last 11 bytes, or to reach into its last 5.
const uint LAST_MATCH_START = PAGE - 12;
const uint LAST_MATCH_END = PAGE - 5;
// Matches are compared this far at first. Only those on the chain are followed to their ends.
const uint COMPARED = 16;
const uint HASH_BITS = 11;

// At first the positions at which four bytes were last seen, by their hash, and later the block.
shared uint scratch[1 << HASH_BITS];
// A bit for each position that has a match.
shared uint match_starts[PAGE / 32];
shared uint unlike_segments;

// What a position's cell holds.
struct Step {
  // Of the match that starts here: 0 for none, and at most COMPARED.
  uint len;
  uint offset;
  // Where the chain from here leaves the segment, or stops at a match that may be longer than
  // COMPARED. For such a match, once it is known to be on the chain, where it ends.
  uint exit;
};

Step step_at(uint position) {
  uint fields = cells[cell(position)];
  return Step(fields & 0x1f, fields >> 5 & 0xfff, fields >> 17);
}

void set_step(uint position, Step step) {
  cells[cell(position)] = step.len | step.offset << 5 | step.exit << 17;
}

uvec4 bytes_at(uint position) {
  uint word = position / 4, shift = position % 4 * 8;
  uvec4 low = uvec4(source[word], source[word + 1], source[word + 2], source[word + 3]);
  uvec4 high = uvec4(low.yzw, source[word + 4]);
  // Two shifts, since one by 32 is undefined.
  return low >> shift | high << 1 << 31 - shift;
}

// How many of the `bytes` at `position` are the same at `earlier`, and may be part of a match.
uint common_length(uvec4 bytes, uint position, uint earlier) {
  // A word without a difference gives -1, which stays huge as an unsigned number.
  uvec4 first = (uvec4(findLSB(bytes ^ bytes_at(earlier))) >> 3) + uvec4(0, 4, 8, 12);
  uint len = min(min(first.x, first.y), min(first.z, first.w));
  return min(len, min(COMPARED, LAST_MATCH_END - position));
}

void try_match(uvec4 bytes, uint position, uint earlier, inout Step best) {
  if (earlier < position && position <= LAST_MATCH_START) {
    uint len = common_length(bytes, position, earlier);
    if (len >= MIN_MATCH && len > best.len) best = Step(len, position - earlier, 0);
  }
}

// Goes through the page in rounds of one position for each invocation, and gives each the best of
// three candidates: the byte before it, and the positions with its hash in this round and before.
void find_matches() {
  // With its low bits turned round, the greatest position is the first of the latest round.
  const uint TURN = SEGMENTS - 1;
  [[dont_unroll]] for (uint round = 0; round < PAGE / SEGMENTS; round++) {
    uint position = round * SEGMENTS + segment;
    uvec4 bytes = bytes_at(position);
    uint hash = bytes.x * 2654435761u >> 32 - HASH_BITS;
    uint in_earlier_round = scratch[hash] ^ TURN;
    barrier();
    atomicMax(scratch[hash], position ^ TURN);
    barrier();
    Step best = Step(0, 0, 0);
    try_match(bytes, position, position - 1, best);
    try_match(bytes, position, scratch[hash] ^ TURN, best);
    try_match(bytes, position, in_earlier_round, best);
    set_step(position, best);
  }
  barrier();
}

// Drops each match that a longer one follows a byte later, and works out the exits from the back.
void link_segment() {
  uint start = segment * SEGMENT, end = start + SEGMENT;
  uint following_len = end < PAGE ? step_at(end).len : 0;
  barrier();
  uint starts = 0;
  for (uint position = end; position-- > start;) {
    Step step = step_at(position);
    uint found_len = step.len;
    if (following_len > found_len) step.len = 0;
    following_len = found_len;
    step.exit = position + max(step.len, 1);
    if (step.len == COMPARED) step.exit = position;
    else if (step.exit < end) step.exit = step_at(step.exit).exit;
    set_step(position, step);
    if (step.len > 0) starts |= 1u << position % 32;
  }
  atomicOr(match_starts[start / 32], starts);
  barrier();
}

// Follows a match that is at least COMPARED long, and returns its end.
uint extend_match(uint position) {
  Step step = step_at(position);
  step.exit = position + COMPARED;
  for (uint more = COMPARED; more == COMPARED; step.exit += more)
    more = common_length(bytes_at(step.exit), step.exit, step.exit - step.offset);
  set_step(position, step);
  return step.exit;
}

void follow_chain() {
  if (segment == 0) {
    for (uint position = 0; position < PAGE;) {
      entrances[position / SEGMENT] = position;
      uint exit = step_at(position).exit;
      position = exit / SEGMENT == position / SEGMENT ? extend_match(exit) : exit;
    }
  }
  barrier();
}

// The whole length of the match at a position on the chain, or 0.
uint match_length(uint position, Step step) {
  return step.len == COMPARED ? step.exit - position : step.len;
}

// The first position from `position` on that has a match, or PAGE.
uint next_match(uint position) {
  uint word = position / 32;
  uint starts = match_starts[word] & 0xffffffffu << position % 32;
  while (starts == 0 && ++word < PAGE / 32) starts = match_starts[word];
  return starts == 0 ? PAGE : word * 32 + findLSB(starts);
}

// Each segment is encoded twice: to learn its size, and then into its place in the block.
bool writing;
uint cursor;

void put(uint byte) {
  if (writing) atomicOr(scratch[cursor / 4], byte << cursor % 4 * 8);
  cursor++;
}

void put_rest_of_length(uint len) {
  if (len < LONG_LENGTH) return;
  for (len -= LONG_LENGTH; len >= 255; len -= 255) put(255);
  put(len);
}

// Puts what comes before the literals of the sequence that begins at `position`.
void put_token(uint position) {
  uint match = next_match(position);
  uint coded_len = match < PAGE ? match_length(match, step_at(match)) - MIN_MATCH : 0;
  put(min(match - position, LONG_LENGTH) << 4 | min(coded_len, LONG_LENGTH));
  put_rest_of_length(match - position);
}

// A literal belongs to the segment that it lies in. A match belongs to the one that it starts in,
// and so does the token after it. A segment's share of the block is thus in one piece.
void encode_segment() {
  if (segment == 0) put_token(0);
  for (uint position = entrances[segment]; position < (segment + 1) * SEGMENT;) {
    Step step = step_at(position);
    uint len = match_length(position, step);
    if (len == 0) {
      put(source_byte(position++));
    } else {
      put(step.offset & 0xff);
      put(step.offset >> 8);
      put_rest_of_length(len - MIN_MATCH);
      position += len;
      put_token(position);
    }
  }
}

void clear_scratch() {
  for (uint word = segment; word < scratch.length(); word += SEGMENTS) scratch[word] = 0;
}

void compress(uint check) {
  find_matches();
  clear_scratch();
  link_segment();
  follow_chain();

  writing = false;
  cursor = 0;
  encode_segment();
  uint len;
  cursor = CHECKSUM + sum_sizes(cursor, len);
  len += CHECKSUM;
  if (len > MAX_BLOCK) {
    report(RAW, uvec2(check, 0));
    return;
  }

  writing = true;
  encode_segment();
  if (segment == 0) scratch[0] = check;
  barrier();
  if (segment * SEGMENT < len) {
    uint word = segment * 4;
    Data(task.to).at[segment] =
        uvec4(scratch[word], scratch[word + 1], scratch[word + 2], scratch[word + 3]);
  }
  report(BLOCK, uvec2(len, 0));
}

void main() {
  clear_scratch();
  if (segment < PAGE / 32) match_starts[segment] = 0;
  if (segment == 0) unlike_segments = 0;
  begin();
  uvec4 bytes = load_source();
  uvec2 first_word = uvec2(source[0], source[1]);
  if (bytes != first_word.xyxy) atomicAdd(unlike_segments, 1);
  uint check = page_crc(bytes) ^ task.key;
  if (unlike_segments == 0) report(FILLED, first_word);
  else compress(check);
}
