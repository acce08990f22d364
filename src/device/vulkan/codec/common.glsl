// What `compress.comp` and `decompress.comp` share. `device/block.rs` defines the format.
//
// One work-group does one page, and each invocation owns one *segment* of 16 bytes. Invocations meet
// only in shared memory and at barriers, so the size of a subgroup does not matter. Both shaders
// stay within 32 KiB of shared memory, and no loop runs more than a few hundred times.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

const uint PAGE = 4096;
const uint CHECKSUM = 4;
const uint MIN_MATCH = 4;
// A length that fills its half of an LZ4 token goes on in further bytes.
const uint LONG_LENGTH = 15;
const uint SEGMENT = 16;
const uint SEGMENTS = PAGE / SEGMENT;
// For sums in two steps, segments are taken in rows of this many.
const uint ROW = 16;
const uint NOWHERE = 0xffffffffu;

layout(local_size_x = SEGMENTS) in;

// `Entry` must match its namesake in `mod.rs`.
struct Task {
  uvec2 from;
  uvec2 to;
  uint len;
  uint key;
};
const uint FILLED = 1, BLOCK = 2, RAW = 3, INTACT = 4, DAMAGED = 5;
struct Entry {
  Task task;
  uint verdict;
  uvec2 value;
};

layout(buffer_reference, std430, buffer_reference_align = 8) coherent buffer Table { Entry at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Data { uvec4 at[]; };
layout(push_constant) uniform Dispatch { Table table; };

shared Task task;
// What is read from the card. Zeros follow it, so that reading a little ahead needs no check.
const uint PADDING_WORDS = 8;
shared uint source[PAGE / 4 + PADDING_WORDS];
// A word for each byte of a page, to be indexed through `cell`.
shared uint cells[PAGE + PAGE / 32];
// Where the chain of LZ4 sequences first enters each segment, or NOWHERE if it leaps over it.
shared uint entrances[SEGMENTS];
shared uint segment_sizes[SEGMENTS];
shared uint row_sizes[SEGMENTS / ROW];
shared uint crc_sum;

#define segment gl_LocalInvocationIndex

// The gaps keep invocations that each walk their own segment on different banks of shared memory.
uint cell(uint position) { return position + position / 32; }

uint source_byte(uint position) { return source[position / 4] >> position % 4 * 8 & 0xff; }

// Fetches the task and prepares shared memory. The table is across the bus, so one invocation
// fetches for all.
void begin() {
  if (segment == 0) {
    task = table.at[gl_WorkGroupID.x].task;
    crc_sum = 0;
  }
  if (segment < PADDING_WORDS) source[PAGE / 4 + segment] = 0;
  if (segment < SEGMENTS / ROW) row_sizes[segment] = 0;
  entrances[segment] = NOWHERE;
  barrier();
}

// Copies the task's bytes to `source`, and returns this invocation's. The card's memory is read
// only here, so a page that is being overwritten still gives one consistent input.
uvec4 load_source() {
  uvec4 bytes = uvec4(0);
  if (segment * SEGMENT < task.len) bytes = Data(task.from).at[segment];
  [[unroll]] for (uint i = 0; i < 4; i++) source[segment * 4 + i] = bytes[i];
  barrier();
  return bytes;
}

void report(uint verdict, uvec2 value) {
  if (segment == 0) {
    table.at[gl_WorkGroupID.x].value = value;
    table.at[gl_WorkGroupID.x].verdict = verdict;
  }
}

// Returns the sum of the sizes of the segments before this one, and that of all in `total`. All
// invocations call it together, once.
uint sum_sizes(uint size, out uint total) {
  segment_sizes[segment] = size;
  atomicAdd(row_sizes[segment / ROW], size);
  barrier();
  uint before = 0;
  total = 0;
  for (uint i = 0; i < ROW; i++) {
    total += row_sizes[i];
    if (i < segment / ROW) before += row_sizes[i];
    if (i < segment % ROW) before += segment_sizes[segment / ROW * ROW + i];
  }
  return before;
}

// A CRC is a polynomial modulo CRC-32's, with x^0 in the highest bit. It is linear, so a page's is
// the sum of its segments', each multiplied by x once for every bit that follows the segment. These
// are the powers of x for 0 to 15 following segments, and for as many following rows.
const uint X_TO_SEGMENTS[16] = {
    0x80000000u, 0xa06a2517u, 0xed627daeu, 0x15141c31u, 0x88d14467u, 0x4721589fu,
    0xe5b592b8u, 0x6325605cu, 0xd7bbfe6au, 0xdb54814cu, 0x0eaee722u, 0x784d2a56u,
    0x62b6ca4bu, 0x291ea462u, 0x6b1d2b53u, 0x8fd2cd3cu};
const uint X_TO_ROWS[16] = {
    0x80000000u, 0xec447f11u, 0x8e7ea170u, 0x05616c82u, 0x6427800eu, 0x5ef840e2u,
    0xbf110f7eu, 0x118f848eu, 0x4d47bae0u, 0xa84bdc84u, 0x0b19ae7fu, 0xaf5619bcu,
    0x6347a4bdu, 0xd91ef3cbu, 0x13d40d42u, 0x5b6cda72u};

uint times_x(uint polynomial) { return polynomial >> 1 ^ (polynomial & 1) * 0xedb88320u; }

uint multiply(uint a, uint b) {
  uint product = 0;
  for (uint power = 0; power < 32; power++) {
    product ^= (a >> 31 - power & 1) * b;
    b = times_x(b);
  }
  return product;
}

// The CRC-32 of the page of which each invocation has its `bytes`. All call it together, once.
uint page_crc(uvec4 bytes) {
  uint crc = segment == 0 ? 0xffffffffu : 0;
  [[unroll]] for (uint i = 0; i < 4; i++) {
    crc ^= bytes[i];
    for (uint bit = 0; bit < 32; bit++) crc = times_x(crc);
  }
  uint following = SEGMENTS - 1 - segment;
  crc = multiply(multiply(crc, X_TO_SEGMENTS[following % ROW]), X_TO_ROWS[following / ROW]);
  atomicXor(crc_sum, crc);
  barrier();
  return ~crc_sum;
}
