// Compresses pages of VRAM into blocks in host memory, a page with each thread block. `mod.rs` is the
// host's side.
//
// An LZ4 encoder is usually one serial walk. Here every position first looks for a match by itself.
// Each thread then picks matches that begin in its own slice, and these are trimmed where they
// overlap. A prefix sum tells each thread where to write its sequences.

#include "page.cuh"

constexpr u32 MAX_BLOCK = 3840;
// LZ4 requires a block to end in five literals, and its last match to begin 12 bytes before the end.
constexpr u32 LAST_MATCH_END = PAGE - 5;
constexpr u32 LAST_MATCH_START = PAGE - 12;
constexpr u32 HASH_BITS = 11;
// Candidates are compared over this many words. Only those that are picked are followed further.
constexpr u32 PROBE_WORDS = 3;
constexpr u32 PROBE = PROBE_WORDS * 4;
// A thread follows a match this far by itself. In a page of one long run, all would go to its end.
constexpr u32 LONG_MATCH = 128;
constexpr u32 MATCHES_PER_SLICE = SLICE / MIN_MATCH;
// A thread copies this many literals itself. Longer runs would keep the rest of its warp waiting.
constexpr u32 SHORT_RUN = 16;

struct alignas(16) Job {
  u64 page;
  u64 salt;
};

// An outcome is one slice: its kind, then two words. The host has cleared the kind.
enum Kind : u32 {
  FILLED = 1,  // the fill's low word, and its high word
  BLOCK = 2,   // the length
  RAW = 3,     // the checksum
};

// The best match at one position, with a length of 0, or from MIN_MATCH to PROBE.
struct Candidate {
  u16 offset : 12;
  u16 len : 4;
};

// The bytes from `start` to `end` repeat those `offset` earlier. All is 0 if there is no match.
struct Match {
  u32 start;
  u32 end;
  u32 offset;
};

struct Run {
  u16 from;
  u16 to;
  u16 len;
};

struct Workspace {
  // Comparisons read a little past the page, and find zeros.
  Slice page[THREADS + 1];
  union {
    // For each hash, a position XORed with THREADS - 1. So the maximum is the earliest position of
    // the latest round.
    u32 positions[1 << HASH_BITS];
    Slice block[THREADS];
  };
  // The padding puts neighbouring threads' rows into different banks.
  Candidate candidates[THREADS][SLICE + 2];
  Run long_runs[PAGE / SHORT_RUN];
  u32 long_run_count;
  CrcTable crc;
};

SHARED Workspace work;

struct Probe {
  u32 words[PROBE_WORDS];
};

DEVICE u32 word_at(u32 position) {
  const u32* words = (const u32*)work.page + position / 4;
  return funnel(words[0], words[1], position * 8);
}

DEVICE Probe probe_at(u32 position) {
  Probe probe;
  const u32* words = (const u32*)work.page + position / 4;
#pragma unroll
  for (u32 i = 0; i < PROBE_WORDS; i++) {
    probe.words[i] = funnel(words[i], words[i + 1], position * 8);
  }
  return probe;
}

DEVICE u32 common_len(Probe a, Probe b) {
  u32 len = PROBE - 4, difference = a.words[PROBE_WORDS - 1] ^ b.words[PROBE_WORDS - 1];
#pragma unroll
  for (u32 i = PROBE_WORDS - 1; i-- > 0;) {
    if (a.words[i] != b.words[i]) {
      len = i * 4;
      difference = a.words[i] ^ b.words[i];
    }
  }
  return len + (difference ? __builtin_ctz(difference) / 8 : 4);
}

// Finds a candidate for every position, in rounds of one position for each thread. A position tries
// the byte before it, and the first place with its hash in this round and in an earlier one.
DEVICE void find_candidates() {
#pragma unroll 1
  for (u32 position = thread_index(); position < PAGE; position += THREADS) {
    Probe mine = probe_at(position);
    u32* entry = &work.positions[mine.words[0] * 2654435761u >> (32 - HASH_BITS)];
    u32 in_earlier_round = *entry ^ (THREADS - 1);
    u32 best_len = position > 0 ? common_len(mine, probe_at(position - 1)) : 0;
    u32 best_offset = 1;
    barrier();
    // Inside a run of one byte all threads would queue for one entry, which the first wins anyway.
    if (best_len < MIN_MATCH) atomic_max(entry, position ^ (THREADS - 1));
    barrier();
    u32 sources[] = {*entry ^ (THREADS - 1), in_earlier_round};
#pragma unroll
    for (u32 source : sources) {
      u32 len = common_len(mine, probe_at(source));
      if (source < position && len > best_len) {
        best_len = len;
        best_offset = position - source;
      }
    }
    bool usable = best_len >= MIN_MATCH && position <= LAST_MATCH_START;
    u32 len = usable ? min(best_len, LAST_MATCH_END - position) : 0;
    work.candidates[position / SLICE][position % SLICE] = {(u16)best_offset, (u16)len};
  }
  barrier();
}

// The first difference in the word at `position` from the one `offset` earlier, or else PAGE.
DEVICE u32 first_difference(u32 position, u32 offset) {
  u32 difference = word_at(position) ^ word_at(position - offset);
  return difference ? position + __builtin_ctz(difference) / 8 : PAGE;
}

// Where a match that is good for PROBE bytes ends, if it is cut off at LONG_MATCH.
DEVICE u32 extended_end(Match match) {
  u32 limit = min(match.start + LONG_MATCH, LAST_MATCH_END), end = PAGE;
#pragma unroll 1
  for (u32 at = match.end; at < limit && end == PAGE; at += 4) {
    end = first_difference(at, match.offset);
  }
  return min(end, limit);
}

// Picks matches that begin in this thread's slice, one after the other. The last may end far beyond.
DEVICE void pick_matches(Match (&matches)[MATCHES_PER_SLICE]) {
  const Candidate* row = work.candidates[thread_index()];
  // A bit for each position that has a match, unless the next position has a longer one.
  u32 starts = 0;
#pragma unroll
  for (u32 i = 0; i < SLICE; i++) {
    bool next_is_longer = i + 1 < SLICE && row[i + 1].len > row[i].len;
    if (row[i].len && !next_is_longer) starts |= 1 << i;
  }
  u32 base = thread_index() * SLICE;
#pragma unroll
  for (Match& match : matches) {
    match = {};
    if (!starts) continue;
    u32 first = __builtin_ctz(starts);
    Candidate candidate = row[first];
    match = {base + first, base + first + candidate.len, candidate.offset};
    if (candidate.len == PROBE) match.end = extended_end(match);
    starts &= ~0u << min(match.end - base, SLICE);
  }
}

// Where a match that is good up to `end` really ends. Each thread of the block checks its slice.
DEVICE u32 find_end_together(u32 end, u32 offset) {
  u32 found = LAST_MATCH_END;
#pragma unroll
  for (u32 i = 0; i < SLICE; i += 4) {
    u32 at = thread_index() * SLICE + i;
    if (at + 4 > end) found = min(found, first_difference(at, offset));
  }
  return PAGE - scan_max(PAGE - found).total;
}

// Gives the matches that were cut off their full length, in order. Most lie within one that has
// been completed, and are left for `trim` to drop.
DEVICE void complete_long_matches(Match (&matches)[MATCHES_PER_SLICE]) {
  // Such a match is the last of its slice. The earliest thread's has the highest claim.
  u32 claim = 0;
#pragma unroll
  for (const Match& match : matches) {
    if (match.end == match.start + LONG_MATCH) {
      claim = (THREADS - 1 - thread_index()) << 24 | match.end << 12 | match.offset;
    }
  }
  while (any_thread(claim)) {
    u32 winner = scan_max(claim).total;
    u32 end = find_end_together(winner >> 12 & 0xfff, winner & 0xfff);
#pragma unroll
    for (Match& match : matches) {
      if (claim == winner && match.end == match.start + LONG_MATCH) match.end = end;
    }
    if ((claim >> 12 & 0xfff) <= end) claim = 0;
  }
}

DEVICE u32 last_end(const Match (&matches)[MATCHES_PER_SLICE]) {
  u32 end = 0;
#pragma unroll
  for (const Match& match : matches) end = max(end, match.end);
  return end;
}

// Cuts off what earlier threads' matches cover, and drops a match of which too little is left.
DEVICE void trim(Match (&matches)[MATCHES_PER_SLICE]) {
  u32 covered = scan_max(last_end(matches)).before;
#pragma unroll
  for (Match& match : matches) {
    match.start = max(match.start, covered);
    if (match.start + MIN_MATCH > match.end || match.start > LAST_MATCH_START) match = {};
  }
}

// How many bytes a length takes outside the token.
DEVICE u32 length_size(u32 len) { return (len + 255 - LONG_LENGTH) / 255; }

DEVICE u32 put_length(u32 at, u32 len) {
  if (len < LONG_LENGTH) return at;
  u8* block = (u8*)work.block;
#pragma unroll 1
  for (len -= LONG_LENGTH; len >= 255; len -= 255) block[at++] = 255;
  block[at++] = len;
  return at;
}

// Writes a token and the literals from `from` to `end`, or leaves those to `copy_long_runs`.
DEVICE u32 put_literals(u32 at, u32 from, u32 end, u32 match_code) {
  u8* block = (u8*)work.block;
  u32 len = end - from;
  block[at] = min(len, LONG_LENGTH) << 4 | min(match_code, LONG_LENGTH);
  at = put_length(at + 1, len);
  if (len > SHORT_RUN) {
    work.long_runs[atomic_add(&work.long_run_count, 1)] = {(u16)from, (u16)at, (u16)len};
  } else {
#pragma unroll 1
    for (u32 i = 0; i < len; i++) block[at + i] = ((const u8*)work.page)[from + i];
  }
  return at + len;
}

DEVICE u32 put_sequence(u32 at, u32 literals_from, Match match) {
  u8* block = (u8*)work.block;
  u32 match_code = match.end - match.start - MIN_MATCH;
  at = put_literals(at, literals_from, match.start, match_code);
  block[at] = match.offset;
  block[at + 1] = match.offset >> 8;
  return put_length(at + 2, match_code);
}

DEVICE void copy_long_runs() {
#pragma unroll 1
  for (u32 index = thread_index() / WARP; index < work.long_run_count; index += WARPS) {
    Run run = work.long_runs[index];
#pragma unroll 1
    for (u32 i = thread_index() % WARP; i < run.len; i += WARP) {
      ((u8*)work.block)[run.to + i] = ((const u8*)work.page)[run.from + i];
    }
  }
}

// Returns the block's length, and writes it to `work.block` unless that is more than MAX_BLOCK.
DEVICE u32 encode(const Match (&matches)[MATCHES_PER_SLICE], u32 check) {
  // A sequence's literals begin where the match before it has ended.
  Scan ends = scan_max(last_end(matches));
  u32 size = 0, anchor = ends.before;
#pragma unroll
  for (const Match& match : matches) {
    if (!match.end) continue;
    u32 literals = match.start - anchor;
    size += 1 + length_size(literals) + literals + 2 +
            length_size(match.end - match.start - MIN_MATCH);
    anchor = match.end;
  }
  work.block[thread_index()] = {};
  Scan sizes = scan_sum(size);
  u32 last_literals = PAGE - ends.total;
  u32 len = FIRST_TOKEN + sizes.total + 1 + length_size(last_literals) + last_literals;
  if (len > MAX_BLOCK) return len;

  u32 at = FIRST_TOKEN + sizes.before;
  anchor = ends.before;
#pragma unroll
  for (const Match& match : matches) {
    if (!match.end) continue;
    at = put_sequence(at, anchor, match);
    anchor = match.end;
  }
  if (thread_index() == 0) work.block[0].words[0] = check;
  if (thread_index() == THREADS - 1) put_literals(at, anchor, PAGE, 0);
  barrier();
  copy_long_runs();
  barrier();
  return len;
}

// Compresses one page into the host memory at `output`, and returns the outcome.
DEVICE Slice compress_page(u64 page, u32 salt, u64 output) {
  u32 thread = thread_index();
  // The page is read only once, so the block is consistent even if the page is changing.
  Slice slice = load_slice(page + thread * SLICE);
  work.page[thread] = slice;
  for (u32 i = thread; i < 1 << HASH_BITS; i += THREADS) work.positions[i] = 0;
  fill(work.crc);
  if (thread == 0) {
    work.page[THREADS] = {};
    work.long_run_count = 0;
  }
  barrier();

  u32 low = work.page[0].words[0], high = work.page[0].words[1];
  const u32* words = slice.words;
  if (!any_thread(words[0] != low || words[1] != high || words[2] != low || words[3] != high)) {
    return {FILLED, low, high};
  }
  u32 check = page_crc(work.crc, slice) ^ salt;

  Match matches[MATCHES_PER_SLICE];
  find_candidates();
  pick_matches(matches);
  complete_long_matches(matches);
  trim(matches);
  u32 len = encode(matches, check);
  if (len > MAX_BLOCK) return {RAW, check};
  if (thread * SLICE < len) store_slice(output + thread * SLICE, work.block[thread]);
  return {BLOCK, len};
}

// Block N does job N. All three arrays are in host memory.
KERNEL(THREADS, 5) void compress(const Job* jobs, u64 outcomes, u64 blocks) {
  // Every read of host memory crosses the link, so one thread makes it for all.
  SHARED Job job;
  u32 index = block_index();
  if (thread_index() == 0) load_pair(&jobs[index].page, job.page, job.salt);
  barrier();
  Slice outcome = compress_page(job.page, job.salt, blocks + (u64)index * PAGE);
  if (thread_index() == 0) store_slice(outcomes + index * SLICE, outcome);
}
