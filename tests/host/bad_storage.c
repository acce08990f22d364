// Preloaded, this plays storage that goes wrong. A file in the folder that VRAM_TEST_FAULTS names
// turns each fault on:
//
// - `storage-stalls`: writes wait until the file is removed.
// - `storage-full`: writes fail at once, as on a full copy-on-write file system.
// - `storage-loses`: writes seem to succeed and are lost, as when a write-back fails. Only the next
//   wait for the write-back tells.
// - `storage-flush-fails`: fdatasync fails.
// - `storage-slow-end`: reads past the first 4 MiB of a file wait until the file is removed.
// - `storage-volatile`: each fdatasync copies its file to `durable`, which is thus what a power cut
//   could leave.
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

ssize_t pread64(int fd, void *bytes, size_t size, off64_t offset) {
    while (offset >= 4 << 20 && has("slow-end")) usleep(10000);
    return REAL(pread64)(fd, bytes, size, offset);
}

static void keep_durable_copy(int fd) {
    static char block[1 << 20] __attribute__((aligned(4096)));
    char next[4096], durable[4096];
    snprintf(next, sizeof next, "%s/next-durable", getenv("VRAM_TEST_FAULTS"));
    snprintf(durable, sizeof durable, "%s/durable", getenv("VRAM_TEST_FAULTS"));
    int copy = open(next, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    for (ssize_t len, done = 0; (len = REAL(pread64)(fd, block, sizeof block, done)) > 0; done += len) {
        if (write(copy, block, len) != len) abort();
    }
    if (close(copy) || rename(next, durable)) abort();
}

int fdatasync(int fd) {
    if (has("flush-fails")) return fail_with(EIO);
    if (has("volatile")) keep_durable_copy(fd);
    return REAL(fdatasync)(fd);
}
