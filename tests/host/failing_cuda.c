// libcuda as it is early in a boot, when it may not run nvidia-modprobe to make its device nodes.
// Like the real one, it keeps the control node open for good, if the made-up host has one.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

enum { CUDA_ERROR_UNKNOWN = 999 };

int cuInit(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/dev/nvidiactl", getenv("VRAM_TEST_HOST") ?: "/nowhere");
  open(path, O_RDONLY | O_CLOEXEC);
  return CUDA_ERROR_UNKNOWN;
}

int cuMemCreate(void) { return CUDA_ERROR_UNKNOWN; }
int cuMemExportToShareableHandle(void) { return CUDA_ERROR_UNKNOWN; }
int cuMemImportFromShareableHandle(void) { return CUDA_ERROR_UNKNOWN; }

int cuGetErrorName(int code, const char **name) {
  *name = code == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : "another error";
  return 0;
}
