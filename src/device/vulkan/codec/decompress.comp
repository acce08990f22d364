// Restores pages from LZ4 blocks, one work-group each, and checks their CRCs.
//
// Every byte of the block is read as if a sequence began there, which gives it a successor. The true
// sequences are the chain of successors from the first. Each byte of the page is then either a
// literal or a pointer to an earlier byte, and pointers are resolved by doubling.
//
// A block may hold anything. Positions only ever move forward, pointers only ever point back, and
// the page leaves shared memory only once its CRC is right.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

// Marks a cell that holds a byte of the page, and not an earlier position.
const uint RESOLVED = 0x10000;
// Each round of doubling halves the longest chain of pointers.
const uint MOST_ROUNDS = 13;

// Where in the page the sequences of each segment of the block begin.
shared uint page_positions[SEGMENTS];
shared uint chain_end;
shared uint bad_offsets;
shared uint rounds_needed;

struct Sequence {
  uint literals_at;
  uint literals;
  uint offset;
  uint match_len;
  // Where the next sequence begins. After the last that is the block's length, and if the block is
  // cut short it is more.
  uint next;
};

// Reads at most 17 bytes, since any longer length is wrong already.
uint read_length(uint len, inout uint position) {
  if (len == LONG_LENGTH) {
    for (uint more = 255; more == 255 && len <= PAGE; len += more) more = source_byte(position++);
  }
  return len;
}

// `position` is within the block, so what is read is within the padding of `source`.
Sequence sequence_at(uint position) {
  uint token = source_byte(position++);
  uint literals = read_length(token >> 4, position);
  Sequence sequence = Sequence(position, literals, 0, 0, position + literals);
  if (sequence.next < task.len) {
    position = sequence.next + 2;
    sequence.offset = source_byte(position - 2) | source_byte(position - 1) << 8;
    sequence.match_len = MIN_MATCH + read_length(token & 0xf, position);
    // A block ends in literals, never in a match.
    sequence.next = position < task.len ? position : task.len + 1;
  }
  return sequence;
}

// Fills `entrances`. First each cell learns where the chain from it would leave its segment, so
// that the serial part takes one step for a whole segment.
void follow_chain(uint segment_end) {
  for (uint position = segment_end; position-- > segment * SEGMENT;) {
    uint next = sequence_at(position).next;
    cells[cell(position)] = next < segment_end ? cells[cell(next)] : next;
  }
  barrier();
  if (segment == 0) {
    uint position = CHECKSUM;
    for (uint len = task.len; position < len; position = cells[cell(position)])
      entrances[position / SEGMENT] = position;
    chain_end = position;
  }
  barrier();
}

// Fills `page_positions`, and says whether the sequences fill the block and make exactly one page.
bool measure_sequences() {
  uint segment_end = min((segment + 1) * SEGMENT, task.len);
  follow_chain(segment_end);
  uint size = 0;
  for (uint position = entrances[segment]; position < segment_end;) {
    Sequence sequence = sequence_at(position);
    size += sequence.literals + sequence.match_len;
    position = sequence.next;
  }
  uint total;
  page_positions[segment] = sum_sizes(size, total);
  barrier();
  return total == PAGE && chain_end == task.len;
}

// Gives each cell of this invocation's segment of the page its literal or its pointer.
void describe_bytes() {
  uint start = segment * SEGMENT;
  uint in_block = 0;
  for (uint stride = SEGMENTS / 2; stride > 0; stride /= 2) {
    if (page_positions[in_block + stride] <= start) in_block += stride;
  }
  // An empty sequence leads up to the first one of that segment of the block.
  Sequence sequence = Sequence(0, 0, 0, 0, entrances[in_block]);
  uint sequence_start = page_positions[in_block];
  for (uint position = start; position < start + SEGMENT; position++) {
    while (position >= sequence_start + sequence.literals + sequence.match_len) {
      sequence_start += sequence.literals + sequence.match_len;
      sequence = sequence_at(sequence.next);
    }
    uint within = position - sequence_start;
    uint described = RESOLVED;
    if (within < sequence.literals) {
      described |= source_byte(sequence.literals_at + within);
    } else if (sequence.offset > 0 && sequence.offset <= position) {
      described = position - sequence.offset;
    } else {
      atomicAdd(bad_offsets, 1);
    }
    cells[cell(position)] = described;
  }
  barrier();
}

// Follows the pointers, and returns this invocation's bytes of the page.
uvec4 resolve_bytes() {
  uint first_cell = cell(segment * SEGMENT);
  uint own[SEGMENT];
  [[unroll]] for (uint i = 0; i < SEGMENT; i++) own[i] = cells[first_cell + i];
  for (uint round = 0; round < MOST_ROUNDS; round++) {
    uint all_resolved = RESOLVED;
    [[unroll]] for (uint i = 0; i < SEGMENT; i++) {
      if (own[i] < RESOLVED) own[i] = cells[cell(own[i])];
      all_resolved &= own[i];
    }
    barrier();
    [[unroll]] for (uint i = 0; i < SEGMENT; i++) cells[first_cell + i] = own[i];
    if (all_resolved == 0) atomicMax(rounds_needed, round + 1);
    barrier();
    if (rounds_needed <= round) break;
  }
  uvec4 bytes = uvec4(0);
  [[unroll]] for (uint i = 0; i < SEGMENT; i++) bytes[i / 4] |= (own[i] & 0xff) << i % 4 * 8;
  return bytes;
}

void main() {
  if (segment == 0) {
    bad_offsets = 0;
    rounds_needed = 0;
  }
  begin();
  uvec4 bytes = load_source();
  uint expected_crc = task.key;
  bool well_formed = true;
  if (task.len < PAGE) {
    expected_crc ^= source[0];
    well_formed = measure_sequences();
    if (well_formed) {
      describe_bytes();
      bytes = resolve_bytes();
    }
  }
  bool intact = page_crc(bytes) == expected_crc && well_formed && bad_offsets == 0;
  if (intact) Data(task.to).at[segment] = bytes;
  report(intact ? INTACT : DAMAGED, uvec2(0));
}
