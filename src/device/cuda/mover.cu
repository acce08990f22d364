// The resident kernel: one block that serves one job ring in host memory.
//
// Warp 0 alone polls the ring, since every poller adds latency on the link. Warp 1 counts
// finished jobs in order and reports them with one fence for many. The other warps copy.
// `channel.rs` is the host's side. `ci/kernels` compiles this file with no CUDA toolkit, which is
// why it includes no header.

typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __attribute__((device, always_inline))
#define SHARED __attribute__((shared))

constexpr u32 RING = 512;
constexpr u64 TO_HOST = 0x100;
// A pause this long between two polls means that another process had the GPU.
constexpr u64 PREEMPTED_NS = 400000;
// Reading 32 slots takes 0.5 µs longer than reading two. So only this many polls do, after one that
// found several jobs.
constexpr u32 WIDE_POLLS = 8;

// Each word ends in the ring's lap, so a half-written job never passes for a whole one.
struct Job {
  u64 from;  // address / 16 << 16 | to_host << 8 | lap
  u64 to;    // address / 16 << 16 | (length / 16 - 1) << 8 | lap
};

struct Status {
  u32 done;  // jobs finished, over all launches
  u32 left;  // the last launch that has ended << 1 | it was preempted
};

struct Block {
  Job jobs[RING];
  u32 finished[RING];  // the job's number + 1
  u32 published;
  u32 closing;  // 0, or 2 | preempted
};

DEVICE u64 now() {
  u64 ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

DEVICE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(~0u, vote); }
// Lane 0's value, so that a warp never diverges on something that changes.
DEVICE u32 agreed(u32 value) { return __nvvm_shfl_sync_idx_i32(~0u, value, 0, 31); }
DEVICE u32 leading(u32 votes) { return ~votes ? __builtin_ctz(~votes) : 32; }
DEVICE void block_fence() { asm volatile("membar.cta;" ::: "memory"); }
DEVICE void system_fence() { asm volatile("membar.sys;" ::: "memory"); }

// The disk has no reader but this GPU, and there the lighter fence saves a round trip over the link.
DEVICE void publish_stores(bool to_host) {
  if (to_host) {
    system_fence();
  } else {
    asm volatile("membar.gl;" ::: "memory");
  }
}

// The copying warps must see all that the host wrote before it posted a job. From sm_70 on, the load
// that finds the job can promise that. Older GPUs need a fence behind that load, which takes longer.
constexpr bool LOADS_ACQUIRE = __CUDA_ARCH__ >= 700;

DEVICE Job load_job(const Job* slot) {
  Job job;
  if (LOADS_ACQUIRE) {
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(job.from), "=l"(job.to) : "l"(slot) : "memory");
  } else {
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(job.from), "=l"(job.to) : "l"(slot) : "memory");
  }
  return job;
}

DEVICE void poll(volatile Block& block, u32 lane, const Job* ring, const volatile u32* pause,
                 u32 next, u32 linger_ns, u32 life_ns, u32 gives_way) {
  u64 born = now(), last_poll = born, last_job = born;
  u32 closing = 0, wide_polls = WIDE_POLLS;
  for (u32 round = 1; !closing; round++) {
    u32 number = next + lane, lap = (number / RING + 1) & 0xff;
    // Nothing starts behind an acquiring load until that has ended. So these come first, and the
    // two trips over the link overlap.
    u64 time = now();
    u32 paused = 0;
    if (round % 8 == 0) paused = *pause;
    Job job = {~lap, ~lap};
    if (lane < 2 || wide_polls) job = load_job(ring + number % RING);
    u32 fresh = leading(ballot((job.from & 0xff) == lap && (job.to & 0xff) == lap));
    if (fresh) {
      if (lane < fresh) {
        block.jobs[number % RING].from = job.from;
        block.jobs[number % RING].to = job.to;
      }
      LOADS_ACQUIRE ? block_fence() : system_fence();
      __nvvm_bar_warp_sync(~0u);
      next += fresh;
      if (lane == 0) block.published = next;
    }
    wide_polls = fresh > 1 ? WIDE_POLLS : wide_polls - (wide_polls > 0);
    if (fresh) last_job = time;
    bool preempted = gives_way && time - last_poll > PREEMPTED_NS;
    bool idle = !fresh && time - last_job >= linger_ns;
    closing = agreed(preempted || paused || idle || time - born > life_ns ? 2 | preempted : 0);
    last_poll = time;
  }
  block_fence();
  if (lane == 0) block.closing = closing;
}

// Whether job `number` will never come in this launch.
DEVICE bool over(volatile Block& block, u32 number) {
  if (!agreed(block.closing)) return false;
  block_fence();
  return (int)(agreed(block.published) - number) <= 0;
}

DEVICE void report(volatile Block& block, u32 lane, volatile Status* status, u32 done, u32 launch) {
  for (;;) {
    u32 number = done + lane;
    u32 count = leading(ballot(block.finished[number % RING] == number + 1));
    if (count) {
      // From sm_70 on fences are cumulative, so this covers the copying warps' stores too.
      block_fence();
      publish_stores(ballot(lane < count && block.jobs[number % RING].from & TO_HOST));
      done += count;
      if (lane == 0) status->done = done;
    } else if (over(block, done)) {
      break;
    }
  }
  system_fence();
  if (lane == 0) status->left = launch << 1 | (block.closing & 1);
}

DEVICE void copy(volatile Block& block, u32 lane, u32 number, u32 step, bool fences) {
  for (;; number += step) {
    while ((int)(agreed(block.published) - number) <= 0) {
      if (over(block, number)) return;
    }
    block_fence();
    u64 from = block.jobs[number % RING].from, to = block.jobs[number % RING].to;
    u32 last = to >> 8 & 0xff;
    bool to_host = from & TO_HOST;
    from = (from >> 16 << 4) + lane * 16;
    to = (to >> 16 << 4) + lane * 16;
    // All loads are in flight before the first store. They are volatile, since the CPU or another
    // multiprocessor may have changed the data. A cache operator such as `.cv` is only a hint.
    u64 low[8], high[8];
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      if (i * 32 + lane <= last) {
        asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(low[i]), "=l"(high[i]) : "l"(from + i * 512) : "memory");
      }
    }
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      if (i * 32 + lane <= last) {
        asm volatile("st.global.cg.v2.u64 [%0], {%1, %2};"
                     :: "l"(to + i * 512), "l"(low[i]), "l"(high[i]) : "memory");
      }
    }
    if (fences) publish_stores(to_host);
    block_fence();
    __nvvm_bar_warp_sync(~0u);
    if (lane == 0) block.finished[number % RING] = number + 1;
  }
}

// Serves jobs from number `first` on. It leaves after `linger_ns` without work, after `life_ns`
// in any case, when `*pause` is set and, if it `gives_way`, when it finds that it shares the GPU.
// Before sm_70 one warp's fence does not cover the stores of another, so `each_warp_fences`.
extern "C" __attribute__((global, launch_bounds(1024))) void mover(
    const Job* ring, volatile Status* status, const volatile u32* pause, u32 first, u32 launch,
    u32 linger_ns, u32 life_ns, u32 gives_way, u32 each_warp_fences) {
  static SHARED Block block;
  u32 thread = __nvvm_read_ptx_sreg_tid_x(), threads = __nvvm_read_ptx_sreg_ntid_x();
  for (u32 i = thread; i < RING; i += threads) block.finished[i] = first;
  if (thread == 0) block.published = first, block.closing = 0;
  __syncthreads();
  u32 warp = thread / 32, lane = thread % 32;
  if (warp == 0) {
    poll(block, lane, ring, pause, first, linger_ns, life_ns, gives_way);
  } else if (warp == 1) {
    report(block, lane, status, first, launch);
  } else {
    copy(block, lane, first + warp - 2, threads / 32 - 2, each_warp_fences);
  }
}
