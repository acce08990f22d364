// Verified load inside a test guest. Each mode runs for ROUNDS, or with 0 until /stop exists.
//   exercise memory MIB ROUNDS    rewrites and checks more memory than the guest has
//   exercise disk DEVICE ROUNDS   rewrites and checks a disk with direct I/O of many sizes
//   exercise put SOCKET PATH      sends an HTTP PUT to a Unix socket
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PAGE = 4096, WORDS = PAGE / 8, SPAN = 2048 };

static uint64_t word(uint64_t page, uint64_t round, uint64_t index) {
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
  if (count != 4) errx(2, "usage: exercise memory|disk|put A B");
  if (!strcmp(arguments[1], "put")) return put(arguments[2], arguments[3]);
  long rounds = atol(arguments[3]);
  rounds = strcmp(arguments[1], "disk") ? memory(atol(arguments[2]) * 256, rounds) : disk(arguments[2], rounds);
  printf("verified %ld rounds\n", rounds);
}
