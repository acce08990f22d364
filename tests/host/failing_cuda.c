// libcuda as it is early in a boot, when it may not run nvidia-modprobe to make its device nodes.
enum { CUDA_ERROR_UNKNOWN = 999 };

int cuInit(void) { return CUDA_ERROR_UNKNOWN; }
int cuMemCreate(void) { return CUDA_ERROR_UNKNOWN; }
int cuMemExportToShareableHandle(void) { return CUDA_ERROR_UNKNOWN; }
int cuMemImportFromShareableHandle(void) { return CUDA_ERROR_UNKNOWN; }

int cuGetErrorName(int code, const char **name) {
  *name = code == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : "another error";
  return 0;
}
