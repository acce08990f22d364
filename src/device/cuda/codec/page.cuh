// What both directions share: the format of `block.rs`, and sums over a page's threads.
//
// One thread block works on one page, and each of its threads owns a slice of 16 bytes.
#pragma once

#include "gpu.cuh"

constexpr u32 PAGE = 4096;
constexpr u32 SLICE = sizeof(Slice);
constexpr u32 THREADS = PAGE / SLICE;
constexpr u32 WARP = 32;
constexpr u32 WARPS = THREADS / WARP;

// A block begins with its checksum.
constexpr u32 FIRST_TOKEN = 4;
// An LZ4 token has four bits for each of two lengths. At this value, more bytes of length follow.
constexpr u32 LONG_LENGTH = 15;
constexpr u32 MIN_MATCH = 4;

DEVICE u32 min(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 max(u32 a, u32 b) { return a > b ? a : b; }

// Values combined over the threads before this one, and over all.
struct Scan {
  u32 before;
  u32 total;
};

// Every thread of the block must call this. `combine` is associative, and 0 is its identity.
template <typename Combine>
DEVICE Scan scan(u32 value, Combine combine) {
  SHARED u32 warp_totals[WARPS];
  u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    u32 below = from_lane_below(value, distance);
    if (lane >= distance) value = combine(value, below);
  }
  if (lane == WARP - 1) warp_totals[warp] = value;
  u32 below = from_lane_below(value, 1);
  barrier();
  Scan result = {lane == 0 ? 0 : below, 0};
#pragma unroll
  for (u32 other = 0; other < WARPS; other++) {
    if (other == warp) result.before = combine(result.before, result.total);
    result.total = combine(result.total, warp_totals[other]);
  }
  barrier();
  return result;
}

DEVICE Scan scan_sum(u32 value) { return scan(value, [](u32 a, u32 b) { return a + b; }); }
DEVICE Scan scan_max(u32 value) { return scan(value, [](u32 a, u32 b) { return max(a, b); }); }

// A CRC-32 is a polynomial modulo a fixed one, with x^0 in the top bit. It is linear, so a page's
// is the sum of its slices', each multiplied by x to the number of bits that follow the slice.
constexpr u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? 0xedb88320 : 0); }

struct SliceFactors {
  u32 of_thread[THREADS];
};

constexpr SliceFactors slice_factors() {
  SliceFactors factors = {};
  u32 factor = 1u << 31;
  for (u32 thread = THREADS; thread-- > 0;) {
    factors.of_thread[thread] = factor;
    for (u32 bit = 0; bit < SLICE * 8; bit++) factor = times_x(factor);
  }
  return factors;
}

TABLE SliceFactors SLICE_FACTORS = slice_factors();

struct CrcTable {
  u32 of_byte[256];
};
static_assert(THREADS == 256, "each thread fills one entry of the table");

// A barrier must follow before the table is used.
DEVICE void fill(CrcTable& table) {
  u32 entry = thread_index();
  for (u32 bit = 0; bit < 8; bit++) entry = times_x(entry);
  table.of_byte[thread_index()] = entry;
}

// The CRC-32 of the page, of which each thread of the block passes its slice.
DEVICE u32 page_crc(const CrcTable& table, Slice slice) {
  u32 factor = SLICE_FACTORS.of_thread[thread_index()];
  u32 crc = thread_index() == 0 ? ~0u : 0;
#pragma unroll
  for (u32 word : slice.words) {
    crc ^= word;
#pragma unroll
    for (u32 byte = 0; byte < 4; byte++) crc = crc >> 8 ^ table.of_byte[crc & 0xff];
  }
  u32 product = 0;
#pragma unroll
  for (u32 bit = 32; bit-- > 0; crc = times_x(crc)) {
    if (factor >> bit & 1) product ^= crc;
  }
  return ~scan(product, [](u32 a, u32 b) { return a ^ b; }).total;
}
