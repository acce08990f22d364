// The kernel that serves one queue's reads of compressed pages. `mod.rs` is the host's side.
//
// It stays while jobs keep coming, since a launch for each batch would have the queues wait for the
// driver's lock. One warp of its first block polls the job ring in host memory, and passes the jobs
// on to a copy of the ring in VRAM. Every other block draws a job's number, waits for it there,
// decodes it, and reports to the host. So no block waits for one that has yet to start.

#include "decode.cuh"

constexpr u32 RING = 256;
// A pause this long between two polls means that another process had the GPU.
constexpr u64 PREEMPTED_NS = 400000;

// Each word ends in 16 bits of the ring's lap, so a half-written job never passes for a whole one.
struct alignas(32) Job {
  u64 block;   // address / 16 << 16 | lap
  u64 page;    // address / 16 << 16 | lap
  u64 detail;  // key << 32 | length << 16 | lap
  u64 unused;
};

// In host memory.
struct Ring {
  Job jobs[RING];
  u32 verdicts[RING];  // (the job's number + 1) << 1 | it was intact
  u64 closed;          // the first job not taken << 32 | the launch << 1 | it was preempted
};

// In VRAM, and zeroed before the first launch.
struct Relay {
  Job jobs[RING];
  u64 closed;
  // The tickets drawn. Launches take turns with the two, and each clears the next one's.
  u32 tickets[2];
};

// Reads job `number`, and says whether it is there yet.
DEVICE bool read_job(const volatile Job* jobs, u32 number, Job& job) {
  const volatile Job& slot = jobs[number % RING];
  load_pair(&slot.block, job.block, job.page);
  job.detail = slot.detail;
  u16 lap = number / RING + 1;
  return (u16)job.block == lap && (u16)job.page == lap && (u16)job.detail == lap;
}

// One warp passes jobs on, from number `next`, until it decides that this launch takes no more.
DEVICE void relay_jobs(volatile Ring* ring, volatile Relay* relay, u32 next, u32 launch,
                       u32 linger_ns, u32 life_ns) {
  u32 lane = thread_index();
  u64 born = now(), last_poll = born, last_job = born;
  bool closing = false, preempted = false;
  while (!closing) {
    Job job;
    u32 missing = ~ballot(read_job(ring->jobs, next + lane, job));
    u32 fresh = missing ? __builtin_ctz(missing) : WARP;
    if (lane < fresh) {
      // Whoever finds the job in the relay then also sees all that was written before it was posted.
      system_fence();
      volatile Job& slot = relay->jobs[(next + lane) % RING];
      slot.block = job.block;
      slot.page = job.page;
      slot.detail = job.detail;
    }
    next += fresh;
    u64 time = now();
    if (fresh) last_job = time;
    preempted = time - last_poll > PREEMPTED_NS;
    bool idle = !fresh && time - last_job >= linger_ns;
    closing = from_first_lane(preempted || idle || time - born > life_ns);
    last_poll = time;
  }
  if (lane == 0) {
    u64 closed = (u64)next << 32 | launch << 1 | preempted;
    relay->tickets[(launch + 1) % 2] = 0;
    relay->closed = closed;
    ring->closed = closed;
  }
}

// Waits for job `number`. False if it will not come in this launch.
DEVICE bool await_job(const volatile Relay* relay, u32 number, u32 launch, Job& job) {
  while (!read_job(relay->jobs, number, job)) {
    u64 closed = relay->closed;
    bool is_closed = ((u32)closed & ~1u) == launch << 1;
    if (is_closed && (int)(number - (u32)(closed >> 32)) >= 0) return false;
  }
  // Pairs with the relaying warp's fence.
  device_fence();
  return true;
}

// Serves jobs from number `first` on. It takes no more after `linger_ns` without one, after
// `life_ns` in any case, and when it finds that it shares the GPU. Before sm_70 one warp's fence
// does not cover the stores of another, so `each_warp_fences`.
KERNEL(THREADS, 5) void decompress(volatile Ring* ring, Relay* relay, u32 first, u32 launch,
                               u32 linger_ns, u32 life_ns, u32 each_warp_fences) {
  SHARED u32 ticket;
  SHARED Job job;
  u32 thread = thread_index();
  // One thread draws the next job while another waits for the last page to cross the link.
  bool draws = thread == 0, reports = thread == WARP;
  prepare_decoder();
  for (;;) {
    bool is_over = false;
    if (draws) {
      u32 drawn = atomic_add(&relay->tickets[launch % 2], 1);
      Job found = {};
      is_over = drawn > 0 && !await_job(relay, first + drawn - 1, launch, found);
      ticket = drawn;
      job = found;
    }
    if (any_thread(is_over)) return;
    if (ticket == 0) {
      if (thread < WARP) relay_jobs(ring, relay, first, launch, linger_ns, life_ns);
      return;
    }

    u32 number = first + ticket - 1;
    Slice page;
    bool intact = decode(job.block >> 16 << 4, job.detail >> 16 & 0xffff, job.detail >> 32, page);
    if (intact) store_slice((job.page >> 16 << 4) + thread * SLICE, page);
    if (each_warp_fences) system_fence();
    barrier();
    if (reports) {
      system_fence();
      ring->verdicts[number % RING] = (number + 1) << 1 | intact;
    }
  }
}
