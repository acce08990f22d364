// Stands between the daemon and the real OpenCL loader, and makes PoCL's CPU device behave like a
// Radeon under an older Rusticl:
//
// - It calls itself a discrete GPU.
// - It keeps a shadow copy of a buffer's host memory. Mapping writes the copy over the host's
//   memory whatever the flags say, and unmapping takes a new copy.
// - While the file `opencl-skips` exists in the folder that VRAM_TEST_FAULTS names, it skips
//   every command and reports it as complete, as amdgpu does after a reset.
// - With OPENCL_DOUBLE_STARTS_ROCR set, listing the platforms starts ROCr, as AMD's own OpenCL does.
//
// Every call that is not defined here is found in the real loader, which this is linked against.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void *Handle;
enum { DEVICE_TYPE = 0x1000, DEVICE_HOST_UNIFIED_MEMORY = 0x1035, DEVICE_TYPE_GPU = 4, MEM_USE_HOST_PTR = 8 };
enum { MOST_SHADOWS = 4096 };

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
// The arguments with which every command ends.
#define EVENTS uint32_t waits, const Handle *wait_for, Handle *event

int clEnqueueMarkerWithWaitList(Handle queue, EVENTS);

static bool skips(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/opencl-skips", getenv("VRAM_TEST_FAULTS") ?: ".");
  return access(path, F_OK) == 0;
}

#define COMMAND(name, ...) \
  return skips() ? clEnqueueMarkerWithWaitList(queue, waits, wait_for, event) : REAL(name)(queue, __VA_ARGS__, waits, wait_for, event)

int clEnqueueReadBuffer(Handle queue, Handle buffer, uint32_t blocking, size_t offset, size_t size, void *host, EVENTS) {
  COMMAND(clEnqueueReadBuffer, buffer, blocking, offset, size, host);
}

int clEnqueueWriteBuffer(Handle queue, Handle buffer, uint32_t blocking, size_t offset, size_t size, const void *host, EVENTS) {
  COMMAND(clEnqueueWriteBuffer, buffer, blocking, offset, size, host);
}

int clEnqueueCopyBuffer(Handle queue, Handle from, Handle to, size_t from_offset, size_t to_offset, size_t size, EVENTS) {
  COMMAND(clEnqueueCopyBuffer, from, to, from_offset, to_offset, size);
}

int clEnqueueFillBuffer(Handle queue, Handle buffer, const void *pattern, size_t pattern_size, size_t offset, size_t size, EVENTS) {
  COMMAND(clEnqueueFillBuffer, buffer, pattern, pattern_size, offset, size);
}

int clEnqueueNDRangeKernel(Handle queue, Handle kernel, uint32_t dimensions, const size_t *offsets, const size_t *global, const size_t *local, EVENTS) {
  COMMAND(clEnqueueNDRangeKernel, kernel, dimensions, offsets, global, local);
}

int clGetPlatformIDs(uint32_t most, Handle *platforms, uint32_t *count) {
  if (getenv("OPENCL_DOUBLE_STARTS_ROCR")) {
    int (*hsa_init)(void) = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_NOW), "hsa_init");
    hsa_init();
  }
  return REAL(clGetPlatformIDs)(most, platforms, count);
}

int clGetDeviceInfo(Handle device, uint32_t name, size_t size, void *value, size_t *size_used) {
  int status = REAL(clGetDeviceInfo)(device, name, size, value, size_used);
  if (status == 0 && value && name == DEVICE_TYPE) *(uint64_t *)value = DEVICE_TYPE_GPU;
  if (status == 0 && value && name == DEVICE_HOST_UNIFIED_MEMORY) *(uint32_t *)value = false;
  return status;
}

typedef struct {
  Handle buffer;
  char *host, *copy;
  size_t size;
} Shadow;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Shadow shadows[MOST_SHADOWS];

// The buffer's shadow, if it has one. A null buffer finds a free entry.
static Shadow *shadow_of(Handle buffer) {
  for (Shadow *shadow = shadows; shadow < shadows + MOST_SHADOWS; shadow++)
    if (shadow->buffer == buffer) return shadow;
  return NULL;
}

Handle clCreateBuffer(Handle context, uint64_t flags, size_t size, void *host, int *status) {
  Handle buffer = REAL(clCreateBuffer)(context, flags, size, host, status);
  if (buffer && flags & MEM_USE_HOST_PTR) {
    pthread_mutex_lock(&lock);
    *shadow_of(NULL) = (Shadow){buffer, host, memcpy(malloc(size), host, size), size};
    pthread_mutex_unlock(&lock);
  }
  return buffer;
}

void *clEnqueueMapBuffer(Handle queue, Handle buffer, uint32_t blocking, uint64_t flags, size_t offset, size_t size, EVENTS, int *status) {
  Shadow *shadow = shadow_of(buffer);
  if (shadow) {
    // The copy is on the GPU, and takes a while to fetch. A running guest stores meanwhile.
    usleep(20000);
    memcpy(shadow->host, shadow->copy, shadow->size);
  }
  return REAL(clEnqueueMapBuffer)(queue, buffer, blocking, flags, offset, size, waits, wait_for, event, status);
}

int clEnqueueUnmapMemObject(Handle queue, Handle buffer, void *mapped, EVENTS) {
  Shadow *shadow = shadow_of(buffer);
  if (shadow) memcpy(shadow->copy, shadow->host, shadow->size);
  return REAL(clEnqueueUnmapMemObject)(queue, buffer, mapped, waits, wait_for, event);
}

int clReleaseMemObject(Handle buffer) {
  pthread_mutex_lock(&lock);
  Shadow *shadow = shadow_of(buffer);
  if (shadow) {
    free(shadow->copy);
    shadow->buffer = NULL;
  }
  pthread_mutex_unlock(&lock);
  return REAL(clReleaseMemObject)(buffer);
}
