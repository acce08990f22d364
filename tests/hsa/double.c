// A strict stand-in for ROCr, with its ABI. Copies finish late and out of order, addresses of the
// agent fault when the CPU touches them, and any misuse aborts the process.
// While the file that HSA_DOUBLE_FAIL names exists, copies fail.
//
// A file `hsa-reset` in the folder that VRAM_TEST_FAULTS names resets a GPU, and is then removed.
// It holds the GPU's index. The GPU's memory is wiped and its queues run on. As in ROCr 6, the first
// reset aborts the process unless a handler takes it, and later ones are not reported at all. With
// `silently` after the index, not even the first is, as in ROCr 5.
//
// While the file `hsa-first-gone` exists there, the first GPU is not listed.
#define _GNU_SOURCE
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CPU = 1, GPUS = 2, GRANULE = 64 << 10, LARGEST = 2 << 20, TOTAL = 1 << 30, SKEW = 8192, MOST = 8192 };
// These are younger than the oldest headers that we build with.
enum { MEMORY_PROPERTIES = 0xA114, AGENT_IS_APU = 1 };
enum { GROUP_POOL, FINE_POOL, COARSE_POOL, POOLS };

#define REQUIRE(condition) \
  do if (!(condition)) fprintf(stderr, "HSA MISUSE in %s: %s\n", __func__, #condition), abort(); while (0)
#define ANSWER(type, answer) return *(type *)value = (answer), HSA_STATUS_SUCCESS

// Memory that an agent reaches at `address`, and that really lies at `real`.
typedef struct {
  char *address, *real;
  size_t size;
  uint64_t agent;
  enum { FREE, ALLOCATED, IMPORTED, LOCKED } kind;
  int fd, copies;
  bool granted;
} Range;

typedef struct {
  Range *to_range, *from_range;
  char *to, *from;
  size_t size;
  atomic_long *signal;
} Copy;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
static Range ranges[MOST];
static Copy copies[MOST];
static int used_ranges, pending;
static bool started;
static hsa_amd_system_event_callback_t handler;
static void *handler_data;

static void leave(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define ENTER REQUIRE(started); __attribute__((cleanup(leave))) int entered = pthread_mutex_lock(&lock)

static bool is_gpu(hsa_agent_t agent) { return agent.handle > CPU && agent.handle <= CPU + GPUS; }

static Range *add(int kind, uint64_t agent, char *real, size_t size, int fd) {
  Range *range = ranges;
  while (range->kind != FREE) REQUIRE(++range < ranges + MOST);
  if (range == ranges + used_ranges) used_ranges++;
  char *address = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(address != MAP_FAILED && real != MAP_FAILED);
  *range = (Range){address, real, size, agent, kind, fd, 0, kind != ALLOCATED};
  return range;
}

static Range *find(const void *address, size_t size) {
  for (Range *range = ranges; range < ranges + used_ranges; range++) {
    size_t offset = (char *)address - range->address;
    if (range->kind != FREE && offset < range->size && size <= range->size - offset) return range;
  }
  REQUIRE(!"the range is no agent's: not allocated, not locked, or a host pointer");
}

static char *real(const Range *range, const void *address) { return range->real + ((char *)address - range->address); }

static hsa_status_t release(Range *range, unsigned kind) {
  REQUIRE(range->kind == kind && range->copies == 0);
  munmap(range->address, range->size);
  if (kind != LOCKED) munmap(range->real, range->size), close(range->fd);
  range->kind = FREE;
  return HSA_STATUS_SUCCESS;
}

static void *engine(void *unused) {
  const char *fail = getenv("HSA_DOUBLE_FAIL");
  for (;;) {
    usleep(100);
    pthread_mutex_lock(&lock);
    while (!pending) pthread_cond_wait(&work, &lock);
    bool failing = fail && access(fail, F_OK) == 0;
    for (int count = pending / 2 + 1; count--;) {
      Copy *slot = copies + rand() % pending, copy = *slot;
      *slot = copies[--pending];
      if (!failing) memcpy(copy.to, copy.from, copy.size);
      copy.to_range->copies--, copy.from_range->copies--;
      atomic_fetch_sub(copy.signal, failing ? 2 : 1);
    }
    pthread_mutex_unlock(&lock);
  }
  return unused;
}

static void report_reset(uint64_t agent) {
  // Older headers lack this kind of event. It has its agent where a memory fault has.
  hsa_amd_event_t event = {.event_type = 1, .memory_fault.agent = {agent}};
  if (handler && handler(&event, handler_data) == HSA_STATUS_SUCCESS) return;
  fprintf(stderr, "HW Exception by GPU node-%d\n", (int)agent);
  abort();
}

static void *resetter(void *unused) {
  char path[4096];
  snprintf(path, sizeof path, "%s/hsa-reset", getenv("VRAM_TEST_FAULTS") ?: ".");
  for (bool reported = false;; usleep(10000)) {
    FILE *file = fopen(path, "r");
    if (!file) continue;
    int index;
    char manner[16];
    int words = fscanf(file, "%d %15s", &index, manner);
    fclose(file);
    REQUIRE(words >= 1);
    uint64_t agent = CPU + 1 + index;
    pthread_mutex_lock(&lock);
    for (Range *range = ranges; range < ranges + used_ranges; range++)
      if ((range->kind == ALLOCATED || range->kind == IMPORTED) && range->agent == agent) memset(range->real, 0, range->size);
    pthread_mutex_unlock(&lock);
    // Whoever waits for the file to go must find the event delivered, or the process ending.
    if (words == 1 && !reported) {
      reported = true;
      if (!handler) unlink(path);
      report_reset(agent);
    }
    unlink(path);
  }
  return unused;
}

hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t callback, void *data) {
  if (!started) return HSA_STATUS_ERROR_NOT_INITIALIZED;
  REQUIRE(!handler);
  handler_data = data;
  handler = callback;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_init(void) {
  pthread_t thread;
  REQUIRE(started || (pthread_create(&thread, 0, engine, 0) == 0 && pthread_create(&thread, 0, resetter, 0) == 0));
  started = true;
  // Some drivers change the environment. A process started with this one finds no double.
  unsetenv("LD_LIBRARY_PATH");
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text) {
  *text = status == HSA_STATUS_ERROR_OUT_OF_RESOURCES ? "HSA_STATUS_ERROR_OUT_OF_RESOURCES: full" : "HSA_STATUS_ERROR: other";
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
  REQUIRE(started);
  char path[4096];
  snprintf(path, sizeof path, "%s/hsa-first-gone", getenv("VRAM_TEST_FAULTS") ?: ".");
  uint64_t gone = access(path, F_OK) == 0 ? CPU + 1 : 0;
  for (uint64_t agent = CPU; agent <= CPU + GPUS; agent++) REQUIRE(agent == gone || !visit((hsa_agent_t){agent}, data));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
  switch ((int)attribute) {
    case HSA_AGENT_INFO_DEVICE: ANSWER(hsa_device_type_t, is_gpu(agent) ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
    // The second GPU is an integrated one. Like today's, it shows that only in its memory properties.
    case HSA_AGENT_INFO_PROFILE: ANSWER(hsa_profile_t, HSA_PROFILE_BASE);
    case MEMORY_PROPERTIES: ANSWER(uint64_t, agent.handle == CPU + 1 ? 0 : 1 << AGENT_IS_APU);
    case HSA_AMD_AGENT_INFO_BDFID: ANSWER(uint32_t, (0xc0 + agent.handle) << 8 | 3 << 3 | 1);
    case HSA_AMD_AGENT_INFO_DOMAIN: ANSWER(uint32_t, 0xbeef);
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return strncpy(value, "HSA double", 64), HSA_STATUS_SUCCESS;
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *), void *data) {
  for (int pool = 0; pool < POOLS; pool++) REQUIRE(!visit((hsa_amd_memory_pool_t){agent.handle * POOLS + pool}, data));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute, void *value) {
  int kind = pool.handle % POOLS;
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT: ANSWER(hsa_amd_segment_t, kind == GROUP_POOL ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
      ANSWER(uint32_t, kind == FINE_POOL ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: ANSWER(size_t, TOTAL);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED: ANSWER(bool, true);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE: ANSWER(size_t, GRANULE);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT: ANSWER(size_t, 4096);
    case HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE: ANSWER(size_t, LARGEST);
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags, void **address) {
  ENTER;
  REQUIRE(pool.handle % POOLS == COARSE_POOL && is_gpu((hsa_agent_t){pool.handle / POOLS}) && !flags);
  REQUIRE(size && size % GRANULE == 0 && size <= LARGEST);
  int fd = memfd_create("hsa-double", MFD_CLOEXEC);
  REQUIRE(fd >= 0 && ftruncate(fd, SKEW + size) == 0);
  Range *range = add(ALLOCATED, pool.handle / POOLS, mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, SKEW), size, fd);
  memset(range->real, 0xa5, size);
  *address = range->address;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void *address) {
  ENTER;
  REQUIRE(find(address, 1)->address == address);
  return release(find(address, 1), ALLOCATED);
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents, const uint32_t *flags, const void *address) {
  ENTER;
  Range *range = find(address, 1);
  REQUIRE(count == 1 && !flags && range->address == address && range->agent == agents->handle);
  range->granted = true;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock(void *host, size_t size, hsa_agent_t *agents, int count, void **address) {
  ENTER;
  REQUIRE(count == 1 && is_gpu(*agents) && size && msync(host, size, MS_ASYNC) == 0);
  for (Range *range = ranges; range < ranges + used_ranges; range++)
    REQUIRE(range->kind != LOCKED || range->real >= (char *)host + size || range->real + range->size <= (char *)host);
  *address = add(LOCKED, agents->handle, host, size, -1)->address;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void *host) {
  ENTER;
  for (Range *range = ranges; range < ranges + used_ranges; range++) {
    if (range->kind != LOCKED || range->real != host) continue;
    REQUIRE(msync(host, range->size, MS_ASYNC) == 0);
    return release(range, LOCKED);
  }
  REQUIRE(!"the host pointer is locked");
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from, hsa_agent_t from_agent, size_t size,
                                       uint32_t waits, const hsa_signal_t *wait_for, hsa_signal_t signal) {
  ENTER;
  Range *a = find(to, size), *b = find(from, size);
  REQUIRE(size && !waits && !wait_for && pending < MOST && a->granted && b->granted && a->agent == b->agent);
  REQUIRE(to_agent.handle == (a->kind == LOCKED ? CPU : a->agent) && from_agent.handle == (b->kind == LOCKED ? CPU : b->agent));
  REQUIRE(hsa_signal_load_scacquire(signal) == 1);
  for (int i = 0; i < pending; i++) REQUIRE(copies[i].signal != (atomic_long *)signal.handle);
  a->copies++, b->copies++;
  copies[pending++] = (Copy){a, b, real(a, to), real(b, from), size, (atomic_long *)signal.handle};
  pthread_cond_signal(&work);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_fill(void *address, uint32_t value, size_t words) {
  ENTER;
  Range *range = find(address, words * 4);
  REQUIRE(range->granted && range->kind != LOCKED && (uintptr_t)address % 4 == 0);
  for (uint32_t *word = (uint32_t *)real(range, address); words--;) *word++ = value;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_memory_copy(void *to, const void *from, size_t size) {
  ENTER;
  for (Range *range = ranges; range < ranges + used_ranges; range++)
    if (range->kind != FREE && (size_t)((char *)to - range->address) < range->size)
      return memcpy(real(find(to, size), to), from, size), HSA_STATUS_SUCCESS;
  return memcpy(to, real(find(from, size), from), size), HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers, hsa_signal_t *signal) {
  REQUIRE(started && !count && !consumers);
  signal->handle = (uint64_t)malloc(sizeof(atomic_long));
  hsa_signal_store_screlease(*signal, value);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  ENTER;
  for (int i = 0; i < pending; i++) REQUIRE(copies[i].signal != (atomic_long *)signal.handle);
  free((void *)signal.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) { return *(atomic_long *)signal.handle; }
void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) { *(atomic_long *)signal.handle = value; }

#ifndef WITHOUT_EXPORT
hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset) {
  ENTER;
  Range *range = find(address, size);
  REQUIRE(range->kind == ALLOCATED);
  *fd = dup(range->fd), *offset = SKEW + ((char *)address - range->address);
  return HSA_STATUS_SUCCESS;
}
#endif

hsa_status_t hsa_amd_interop_map_buffer(uint32_t count, hsa_agent_t *agents, int fd, uint32_t flags, size_t *size, void **address,
                                        size_t *metadata_size, const void **metadata) {
  ENTER;
  REQUIRE(count == 1 && is_gpu(*agents) && !flags && !metadata_size && !metadata);
  *size = lseek(fd, 0, SEEK_END);
  *address = add(IMPORTED, agents->handle, mmap(0, *size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), *size, -1)->address;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_interop_unmap_buffer(void *address) {
  ENTER;
  REQUIRE(find(address, 1)->address == address);
  return release(find(address, 1), IMPORTED);
}
