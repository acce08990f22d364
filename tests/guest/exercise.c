// Verified load inside a test guest. ROUNDS of 0 means until /stop exists.
//   exercise memory MIB ROUNDS    rewrites and checks more memory than the guest has
//   exercise packable MIB ROUNDS  the same, with pages that compress to about a third
//   exercise disk DEVICE ROUNDS   rewrites and checks a disk with direct I/O of many sizes
//   exercise swap MIB CGROUP      swaps memory out and back in once, and prints both times in ms
//   exercise put SOCKET PATH      sends an HTTP PUT to a Unix socket
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, WORDS = PAGE / 8, SPAN = 2048 };

static int packable;

static uint64_t word(uint64_t page, uint64_t round, uint64_t index) {
  // Seven pages in eight repeat themselves, after many different lengths.
  if (packable && page % 8) index %= 24 * (page % 8) + page % 23;
  return (page * WORDS + index + 1) * 0x9e3779b97f4a7c15u ^ round;
}

static void fill(uint64_t *at, uint64_t page, uint64_t round) {
  for (int i = 0; i < WORDS; i++) at[i] = word(page, round, i);
}

static void check(const uint64_t *at, uint64_t page, uint64_t round) {
  for (int i = 0; i < WORDS; i++)
    if (at[i] != word(page, round, i)) errx(1, "WRONG DATA in page %lu, round %lu", page, round);
}

static int another(long done, long rounds) {
  return rounds ? done < rounds : done == 0 || access("/stop", F_OK) != 0;
}

static long memory(long pages, long rounds) {
  uint64_t *all = aligned_alloc(PAGE, pages * PAGE);
  if (!all) err(1, "allocating");
  for (long page = 0; page < pages; page++) fill(all + page * WORDS, page, 0);
  long round = 0;
  for (; another(round, rounds); round++) {
    for (long page = 0; page < pages; page++) {
      check(all + page * WORDS, page, round);
      fill(all + page * WORDS, page, round + 1);
    }
  }
  return round;
}

static long disk(const char *path, long rounds) {
  int fd = open(path, O_RDWR | O_DIRECT);
  uint64_t *buffer = aligned_alloc(PAGE, 256 * PAGE);
  if (fd < 0 || !buffer) err(1, "%s", path);
  long round = 0;
  for (; another(round, rounds); round++) {
    for (int reading = 0; reading < 2; reading++) {
      for (long page = 0, count; page < SPAN; page += count) {
        count = 1 << rand() % 9;
        if (count > SPAN - page) count = SPAN - page;
        for (long i = 0; i < count; i++) fill(buffer + i * WORDS, page + i, reading ? ~round : round);
        ssize_t done = reading ? pread(fd, buffer, count * PAGE, page * PAGE)
                               : pwrite(fd, buffer, count * PAGE, page * PAGE);
        if (done != count * PAGE) err(1, "I/O at page %ld", page);
        for (long i = 0; i < count; i++) check(buffer + i * WORDS, page + i, round);
      }
    }
  }
  return round;
}

static double now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

// The number that follows `key` in a file.
static long number_in(const char *path, const char *key) {
  char text[8192] = "";
  int fd = open(path, O_RDONLY);
  char *at = fd >= 0 && read(fd, text, sizeof text - 1) > 0 ? strstr(text, key) : NULL;
  if (!at) errx(1, "cannot read %s", path);
  close(fd);
  return atol(at + strlen(key));
}

// Only the first half of a page is filled, so that a compressor neither shines nor is useless.
static void fill_half(uint64_t *at, uint64_t page) {
  for (int i = 0; i < WORDS; i++) at[i] = i < WORDS / 2 ? word(page, 0, i) : 0;
}

static int swap(long pages, const char *cgroup) {
  if (chdir(cgroup)) err(1, "%s", cgroup);
  int members = open("cgroup.procs", O_WRONLY), reclaim = open("memory.reclaim", O_WRONLY);
  if (reclaim < 0 || dprintf(members, "0") < 0) err(1, "joining %s", cgroup);
  uint64_t *all = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (all == MAP_FAILED) err(1, "allocating");
  // A huge page goes out whole to some disks and in parts to others.
  madvise(all, pages * PAGE, MADV_NOHUGEPAGE);
  for (long page = 0; page < pages; page++) fill_half(all + page * WORDS, page);

  // A page is out once its write has ended and it has been freed, which takes several passes.
  double began = now_ms();
  for (long held; (held = number_in("memory.current", "")) > pages * PAGE / 20;) {
    dprintf(reclaim, "%ld", held - pages * PAGE / 40);
    if (now_ms() - began > 120e3) errx(1, "%ld bytes do not go to swap", held);
  }
  double out = now_ms() - began;

  long faults = number_in("memory.stat", "pgmajfault ");
  began = now_ms();
  for (long page = 0; page < pages; page++) (void)*(volatile uint64_t *)(all + page * WORDS);
  double in = now_ms() - began;
  faults = number_in("memory.stat", "pgmajfault ") - faults;
  if (faults < pages * 9 / 10) errx(1, "only %ld of %ld pages came from the disk", faults, pages);

  for (long page = 0; page < pages; page++) {
    uint64_t expected[WORDS];
    fill_half(expected, page);
    if (memcmp(all + page * WORDS, expected, PAGE)) errx(1, "WRONG DATA in page %ld", page);
  }
  printf("%.0f %.0f\n", out, in);
  return 0;
}

static int put(const char *socket_path, const char *path) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, socket_path, sizeof address.sun_path - 1);
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(fd, (struct sockaddr *)&address, sizeof address)) err(1, "%s", socket_path);
  dprintf(fd, "PUT %s HTTP/1.1\r\nHost: localhost\r\n\r\n", path);
  char reply[512] = "";
  if (read(fd, reply, sizeof reply - 1) < 0 || strncmp(reply, "HTTP/1.1 20", 11)) errx(1, "%s", reply);
  return 0;
}

int main(int count, char **arguments) {
  if (count != 4) errx(2, "usage: exercise memory|packable|disk|swap|put A B");
  if (!strcmp(arguments[1], "put")) return put(arguments[2], arguments[3]);
  if (!strcmp(arguments[1], "swap")) return swap(atol(arguments[2]) * 256, arguments[3]);
  packable = !strcmp(arguments[1], "packable");
  long rounds = atol(arguments[3]);
  rounds = strcmp(arguments[1], "disk") ? memory(atol(arguments[2]) * 256, rounds) : disk(arguments[2], rounds);
  printf("verified %ld rounds\n", rounds);
}
