// Preloaded, this plays storage that goes wrong. A file in the folder that VRAM_TEST_FAULTS names
// turns each fault on:
//
// - `storage-stalls`: writes wait until the file is removed.
// - `storage-full`: writes fail at once, as on a full copy-on-write file system.
// - `storage-loses`: writes seem to succeed and are lost, as when a write-back fails. Only the next
//   wait for the write-back tells.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static atomic_bool lost_a_write;

static bool has(const char *fault) {
  char path[4096];
  snprintf(path, sizeof path, "%s/storage-%s", getenv("VRAM_TEST_FAULTS"), fault);
  return access(path, F_OK) == 0;
}

static int fail_with(int error) {
  errno = error;
  return -1;
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset) {
  while (has("stalls")) usleep(10000);
  if (has("full")) return fail_with(ENOSPC);
  if (!has("loses")) return REAL(pwrite64)(fd, bytes, size, offset);
  lost_a_write = true;
  return size;
}

int sync_file_range(int fd, off64_t offset, off64_t size, unsigned flags) {
  return atomic_exchange(&lost_a_write, false) ? fail_with(EIO) : REAL(sync_file_range)(fd, offset, size, flags);
}
