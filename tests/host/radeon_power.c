// Preloaded, this plays the part of amdgpu that powers an idle card down. It sees ioctls on a
// made-up render node, which is a plain file, and appends a byte to that file for each.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// DRM_IOCTL_VERSION, with the size that the structure has on 64-bit hosts.
#define VERSION_REQUEST 0xc0406400ul

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  char link[64], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (request == VERSION_REQUEST && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/dri/renderD")) {
    int node = open(path, O_WRONLY | O_APPEND);
    int written = write(node, ".", 1);
    close(node);
    return written == 1 ? 0 : -1;
  }
  int (*real)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
  return real(fd, request, argument);
}
