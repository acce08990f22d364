// The instructions that the codec's kernels need beyond C++. `ci/kernels` compiles them with no
// CUDA toolkit, whose headers would otherwise supply these.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static inline __attribute__((device, always_inline))
#define SHARED static __attribute__((shared))
#define TABLE static __attribute__((device)) const
#define KERNEL(threads, blocks) extern "C" __attribute__((global, launch_bounds(threads, blocks)))

// What one thread loads or stores at a time.
struct alignas(16) Slice {
  u32 words[4];
};

DEVICE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }

DEVICE void barrier() { __syncthreads(); }
// A barrier that also tells whether any thread of the block has voted.
DEVICE bool any_thread(bool vote) { return __nvvm_bar0_or(vote); }

DEVICE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(~0u, vote); }
DEVICE u32 from_first_lane(u32 value) { return __nvvm_shfl_sync_idx_i32(~0u, value, 0, 31); }
DEVICE u32 from_lane_below(u32 value, u32 by) { return __nvvm_shfl_sync_up_i32(~0u, value, by, 0); }

DEVICE u32 atomic_add(u32* word, u32 value) { return __nvvm_atom_add_gen_i((int*)word, value); }
DEVICE void atomic_max(u32* word, u32 value) { __nvvm_atom_max_gen_ui(word, value); }

// The four bytes that begin `bits` (modulo 32) into `low`, and go on in `high`.
DEVICE u32 funnel(u32 low, u32 high, u32 bits) {
  u32 word;
  asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(bits));
  return word;
}

// The load is volatile, since the CPU or another multiprocessor may have changed the data. A cache
// operator such as `.cv` is only a hint.
DEVICE Slice load_slice(u64 address) {
  Slice slice;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(slice.words[0]), "=r"(slice.words[1]), "=r"(slice.words[2]),
                 "=r"(slice.words[3])
               : "l"(address) : "memory");
  return slice;
}

DEVICE void store_slice(u64 address, Slice slice) {
  asm volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(address), "r"(slice.words[0]), "r"(slice.words[1]), "r"(slice.words[2]),
                  "r"(slice.words[3]) : "memory");
}

// Two words with one request. Each is read whole, but one may be newer than the other.
DEVICE void load_pair(const volatile u64* pair, u64& first, u64& second) {
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second) : "l"(pair) : "memory");
}

// Orders this thread's earlier loads and stores before its later ones, also as the host sees them.
DEVICE void system_fence() { asm volatile("membar.sys;" ::: "memory"); }

// Likewise, as far as this GPU sees them.
DEVICE void device_fence() { asm volatile("membar.gl;" ::: "memory"); }

DEVICE u64 now() {
  u64 ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}
