// Preloaded, this plays the kernel's driver behind a made-up render node, which is a plain file.
//
// - Each request for the driver's version appends a byte to that file. They keep a Radeon awake.
// - amdgpu's count of VRAM losses is the number in the file `vram-losses`.
// - xe and i915 have 4 GiB of VRAM, of which they report as used the number in the file `intel-used`.
//
// Those files lie in the folder that VRAM_TEST_FAULTS names. A missing one holds zero.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// With the sizes that their structures have on 64-bit hosts.
#define DRM_IOCTL_VERSION 0xc0406400ul
#define DRM_IOCTL_AMDGPU_INFO 0x40206445ul
#define DRM_IOCTL_XE_DEVICE_QUERY 0xc0286440ul
#define DRM_IOCTL_I915_QUERY 0xc0106479ul

static uint64_t number_in(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("VRAM_TEST_FAULTS"), name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  unsigned long number;
  if (fscanf(file, "%lu", &number) != 1) abort();
  fclose(file);
  return number;
}

static int refuse(void) {
  errno = EINVAL;
  return -1;
}

static int version(const char *path) {
  int node = open(path, O_WRONLY | O_APPEND);
  int written = write(node, ".", 1);
  close(node);
  return written == 1 ? 0 : -1;
}

static int amdgpu_info(void *argument) {
  struct { uint32_t *answer; uint32_t size, query; } *info = argument;
  if (info->query != 0x1f || info->size != 4) return refuse();
  *info->answer = number_in("vram-losses");
  return 0;
}

static int xe_query(void *argument) {
  struct { uint64_t extensions; uint32_t query, size; void *answer; } *query = argument;
  struct {
    uint32_t count, padding;
    struct { uint16_t class, instance; uint32_t page_size; uint64_t total, used, rest[8]; } regions[2];
  } answer = {
      .count = 2,
      .regions = {{.class = 0, .total = 64ul << 30, .used = 1},
                  {.class = 1, .instance = 1, .total = 4ul << 30, .used = number_in("intel-used")}},
  };
  if (query->query != 1 || (query->size != 0 && query->size != sizeof answer)) return refuse();
  if (query->size != 0) memcpy(query->answer, &answer, sizeof answer);
  query->size = sizeof answer;
  return 0;
}

static int i915_query(void *argument) {
  struct item { uint64_t id; int32_t length; uint32_t flags; uint32_t *answer; };
  struct { uint32_t count, flags; struct item *items; } *query = argument;
  struct {
    uint32_t count, reserved[3];
    struct { uint16_t class, instance; uint32_t reserved; uint64_t total, free, rest[8]; } regions[2];
  } answer = {
      .count = 2,
      .regions = {{.class = 0, .total = 64ul << 30, .free = 1},
                  {.class = 1, .total = 4ul << 30, .free = (4ul << 30) - number_in("intel-used")}},
  };
  if (query->count != 1 || query->flags != 0) return refuse();
  // An item's own error goes in its length. The driver wants the answer's reserved words blank.
  struct item *item = query->items;
  int is_valid = item->id == 4 && item->flags == 0 && item->length >= (int32_t)sizeof answer &&
                 (item->answer[1] | item->answer[2] | item->answer[3]) == 0;
  if (is_valid) memcpy(item->answer, &answer, sizeof answer);
  item->length = is_valid ? (int32_t)sizeof answer : -EINVAL;
  return 0;
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  char link[64], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/dri/renderD")) {
    switch (request) {
      case DRM_IOCTL_VERSION: return version(path);
      case DRM_IOCTL_AMDGPU_INFO: return amdgpu_info(argument);
      case DRM_IOCTL_XE_DEVICE_QUERY: return xe_query(argument);
      case DRM_IOCTL_I915_QUERY: return i915_query(argument);
      default: return refuse();
    }
  }
  int (*real)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
  return real(fd, request, argument);
}
