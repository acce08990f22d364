// Decodes one block with one thread block, in a few microseconds and whatever the block holds.
//
// LZ4 has two serial chains, and both are shortened by pointer jumping. Each token's place follows
// from the one before, so every byte is read as if it were a token, and then the true ones are
// marked. A match may copy from another match, so every byte of the page gets the index of its
// source, and follows it until that is a literal.
#pragma once

#include "page.cuh"

// A source below this is an earlier byte of the page. From here on it is a byte of the block.
constexpr u32 IN_BLOCK = PAGE;

union Indices {
  u16 of_byte[PAGE];
  Slice slices[THREADS][2];
};

struct Decoder {
  // A length that begins in the last bytes is read a little past them, and finds zeros.
  Slice block[THREADS + 2];
  union {
    u8 is_token[PAGE];
    Slice token_slices[THREADS];
  };
  Indices indices[2];
  CrcTable crc;
};

SHARED Decoder decoder;

struct Sequence {
  u32 literals_at;
  u32 literals;
  u32 offset;
  // 0 in the last sequence.
  u32 match;
  // Where the next token is, or the block's length.
  u32 next;
  // False if it runs past the block, or the block ends with its match.
  bool fits;
};

DEVICE u32 block_byte(u32 at) { return ((const u8*)decoder.block)[at]; }

// It gives up on a length beyond a page, which no intact block has. So it reads at most 17 bytes.
DEVICE u32 read_length(u32& at, u32 len) {
  if (len < LONG_LENGTH) return len;
  u32 more;
#pragma unroll 1
  do {
    more = block_byte(at++);
    len += more;
  } while (more == 255 && len <= PAGE);
  return len;
}

// What a token at `at` would mean, in a block of `len` bytes.
DEVICE Sequence read_sequence(u32 at, u32 len) {
  u32 token = block_byte(at++);
  u32 literals = read_length(at, token >> 4);
  Sequence sequence = {at, literals, 0, 0, len, at + literals == len};
  at += literals;
  if (at >= len) return sequence;
  sequence.offset = block_byte(at) | block_byte(at + 1) << 8;
  at += 2;
  sequence.match = read_length(at, token & 15) + MIN_MATCH;
  sequence.next = min(at, len);
  sequence.fits = at < len;
  return sequence;
}

// Returns a bit for each byte of this thread's slice of the block that is a token.
DEVICE u32 find_tokens(u32 len) {
  u16* jump = decoder.indices[0].of_byte;
  u16* longer_jump = decoder.indices[1].of_byte;
#pragma unroll 1
  for (u32 at = thread_index(); at <= len; at += THREADS) jump[at] = read_sequence(at, len).next;
  barrier();
  // After N rounds the first 2^N tokens are marked, and a jump passes that many. Jumps only go
  // forwards, so there are at most 11 rounds. A mark that is seen early marks another true token.
  while (jump[FIRST_TOKEN] != len) {
#pragma unroll 4
    for (u32 at = thread_index(); at <= len; at += THREADS) {
      u32 target = jump[at];
      if (decoder.is_token[at]) decoder.is_token[target] = 1;
      longer_jump[at] = jump[target];
    }
    u16* spare = jump;
    jump = longer_jump;
    longer_jump = spare;
    barrier();
  }
  Slice marks = decoder.token_slices[thread_index()];
  u32 tokens = 0;
#pragma unroll
  for (u32 i = 0; i < SLICE; i++) {
    bool is_marked = marks.words[i / 4] >> (i % 4 * 8) & 1;
    if (is_marked && thread_index() * SLICE + i < len) tokens |= 1 << i;
  }
  return tokens;
}

// Notes that `len` bytes of the page from `at` on come from `source` on. The distance to the source,
// which is never 0, is put at the first of them and at the start of each slice among them.
DEVICE void note_distance(u32 at, u32 len, u32 source) {
#pragma unroll 1
  for (u32 i = at; i < at + len; i = (i / SLICE + 1) * SLICE) {
    decoder.indices[0].of_byte[i] = source - at;
  }
}

// Notes the distances of all sequences. False, for all threads, unless they make up one page.
DEVICE bool note_sequences(u32 len) {
  u32 tokens = find_tokens(len), base = thread_index() * SLICE;
  u32 size = 0;
  for (u32 left = tokens; left; left &= left - 1) {
    Sequence sequence = read_sequence(base + __builtin_ctz(left), len);
    size += sequence.literals + sequence.match;
  }
  Scan sizes = scan_sum(size);
  if (sizes.total != PAGE) return false;
  for (Slice& slice : decoder.indices[0].slices[thread_index()]) slice = {};
  barrier();

  bool damaged = false;
  u32 at = sizes.before;
  for (u32 left = tokens; left; left &= left - 1) {
    Sequence sequence = read_sequence(base + __builtin_ctz(left), len);
    note_distance(at, sequence.literals, IN_BLOCK + sequence.literals_at);
    at += sequence.literals;
    damaged |= !sequence.fits || (sequence.match && (sequence.offset == 0 || sequence.offset > at));
    note_distance(at, sequence.match, at - sequence.offset);
    at += sequence.match;
  }
  return !any_thread(damaged);
}

// Turns the distances into a source for every byte, and follows each to a literal.
DEVICE void resolve_sources() {
  u32 base = thread_index() * SLICE, distance = 0;
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    Slice slice = decoder.indices[0].slices[thread_index()][half];
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 at = base + half * 8 + i * 2, pair = slice.words[i];
      if (pair & 0xffff) distance = pair;
      slice.words[i] = (at + distance) & 0xffff;
      if (pair >> 16) distance = pair >> 16;
      slice.words[i] |= (at + 1 + distance) << 16;
    }
    decoder.indices[0].slices[thread_index()][half] = slice;
  }
  barrier();
  // Sources lie backwards, and earlier rounds are resolved. Within a round threads take short cuts
  // through each other's entries, of which the old and the new value lead to the same literal.
  volatile u16* sources = decoder.indices[0].of_byte;
#pragma unroll 1
  for (u32 at = thread_index(); at < PAGE; at += THREADS) {
    for (u32 source = sources[at]; source < IN_BLOCK;) {
      source = sources[source];
      sources[at] = source;
    }
    barrier();
  }
}

DEVICE Slice gather_literals() {
  Slice page = {};
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    Slice sources = decoder.indices[0].slices[thread_index()][half];
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      u32 source = sources.words[i / 2] >> (i % 2 * 16) & 0xffff;
      page.words[half * 2 + i / 4] |= block_byte(source - IN_BLOCK) << (i % 4 * 8);
    }
  }
  return page;
}

// A barrier must follow before the first block is decoded.
DEVICE void prepare_decoder() {
  fill(decoder.crc);
  if (thread_index() < 2) decoder.block[THREADS + thread_index()] = {};
}

// Restores this thread's slice of the page that is stored at `address`. `len` and `key` are those
// of `block::decompress`. It returns the same to all threads: whether the page is intact.
DEVICE bool decode(u64 address, u32 len, u32 key, Slice& page) {
  u32 thread = thread_index();
  Slice stored = {};
  if (thread * SLICE < len) stored = load_slice(address + thread * SLICE);
  if (len == PAGE) {
    page = stored;
    return page_crc(decoder.crc, page) == key;
  }
  if (len <= FIRST_TOKEN || len > PAGE) return false;

  // All of the last block is overwritten, so nothing of it can reach this page.
  decoder.block[thread] = stored;
  decoder.token_slices[thread] = {};
  if (thread == 0) decoder.is_token[FIRST_TOKEN] = 1;
  barrier();
  u32 check = decoder.block[0].words[0];
  if (!note_sequences(len)) return false;
  resolve_sources();
  page = gather_literals();
  return (page_crc(decoder.crc, page) ^ key) == check;
}
