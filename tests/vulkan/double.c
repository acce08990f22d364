// Stands in for libvulkan.so.1, and makes the real driver below it behave like a Radeon's:
//
// - It refuses to import shared memory by its address, if VULKAN_DOUBLE_REFUSES_ADDRESSES is set.
// - It calls itself a discrete GPU, if VULKAN_DOUBLE_IS_DISCRETE is set.
// - It calls itself Intel's instead, if VULKAN_DOUBLE_IS_INTEL is set.
// - It has a second queue family that can only copy. Both families share the driver's one queue.
//
// Files in the folder VRAM_TEST_FAULTS switch on what a test wants to happen:
//
//   reset       every submission is skipped and its fence is signalled, as amdgpu does after a reset
//   no-memory   the next submission is refused for lack of memory, which removes the file
//   neighbour   work on the compute family takes a time slice longer than it would
//   hog         work on the compute family does not finish for as long as the file exists
//
// What a driver with two families would not forgive is reported with the word MISUSE.
#define _GNU_SOURCE
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

enum { COMPUTE_FAMILY, TRANSFER_FAMILY };
static const int64_t TIME_SLICE_NS = 3000000;

// The calls that are replaced below. `real_NAME` is the driver's own.
#define REPLACED(X)                                                                                \
  X(GetDeviceProcAddr) X(GetPhysicalDeviceQueueFamilyProperties) X(CreateDevice) X(GetDeviceQueue) \
  X(CreateBuffer) X(AllocateMemory) X(CreateCommandPool) X(AllocateCommandBuffers) X(CmdDispatch)  \
  X(CmdPipelineBarrier) X(QueueSubmit) X(GetFenceStatus) X(GetPhysicalDeviceProperties2)
#define DECLARE(name) static PFN_vk##name real_##name;
REPLACED(DECLARE)

// One number for each handle: a pool's or command buffer's family, or when a fence may signal.
static struct { const void* handle; int64_t value; } notes[256];
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;

static void misuse(const char* what) { fprintf(stderr, "MISUSE: %s\n", what); }

static size_t place_of(const void* handle) {
  for (size_t i = 0; i < sizeof notes / sizeof *notes; i++)
    if (notes[i].handle == handle || !notes[i].handle) return i;
  misuse("more pools, command buffers and fences than the double has room for");
  abort();
}

static void note(const void* handle, int64_t value) {
  pthread_mutex_lock(&notes_lock);
  size_t place = place_of(handle);
  notes[place].handle = handle;
  notes[place].value = value;
  pthread_mutex_unlock(&notes_lock);
}

static int64_t noted(const void* handle) {
  pthread_mutex_lock(&notes_lock);
  int64_t value = notes[place_of(handle)].value;
  pthread_mutex_unlock(&notes_lock);
  return value;
}

static const char* path_of(const char* fault) {
  static __thread char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("VRAM_TEST_FAULTS"), fault);
  return path;
}

static bool is_on(const char* fault) { return access(path_of(fault), F_OK) == 0; }

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2* answer) {
  real_GetPhysicalDeviceProperties2(gpu, answer);
  if (getenv("VULKAN_DOUBLE_IS_DISCRETE"))
    answer->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (getenv("VULKAN_DOUBLE_IS_INTEL")) answer->properties.vendorID = 0x8086;
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice gpu, uint32_t* count,
                                                   VkQueueFamilyProperties* families) {
  // The validation layer expects to be asked for the count first.
  *count = 1;
  real_GetPhysicalDeviceQueueFamilyProperties(gpu, count, families);
  *count = 2;
  if (families)
    families[TRANSFER_FAMILY] = (VkQueueFamilyProperties){.queueFlags = VK_QUEUE_TRANSFER_BIT, .queueCount = 1};
}

static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo* info,
                             const VkAllocationCallbacks* allocator, VkDevice* device) {
  if (info->queueCreateInfoCount != 2) misuse("a family is left out");
  VkDeviceCreateInfo one_family = *info;
  one_family.queueCreateInfoCount = 1;
  return real_CreateDevice(gpu, &one_family, allocator, device);
}

// The transfer queue is the real queue's handle plus one.
static void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue* queue) {
  real_GetDeviceQueue(device, COMPUTE_FAMILY, index, queue);
  *queue = (VkQueue)((uintptr_t)*queue + family);
}

static VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo* info,
                             const VkAllocationCallbacks* allocator, VkBuffer* buffer) {
  if (info->sharingMode != VK_SHARING_MODE_CONCURRENT || info->queueFamilyIndexCount != 2)
    misuse("a buffer belongs to one family");
  VkBufferCreateInfo exclusive = *info;
  exclusive.sharingMode = VK_SHARING_MODE_EXCLUSIVE;
  return real_CreateBuffer(device, &exclusive, allocator, buffer);
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                               const VkAllocationCallbacks* allocator, VkDeviceMemory* memory) {
  for (const VkBaseInStructure* next = info->pNext; next; next = next->pNext) {
    if (next->sType == VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT &&
        getenv("VULKAN_DOUBLE_REFUSES_ADDRESSES")) {
      fputs("The double refuses an address\n", stderr);
      return VK_ERROR_INVALID_EXTERNAL_HANDLE;
    }
  }
  return real_AllocateMemory(device, info, allocator, memory);
}

static VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo* info,
                                  const VkAllocationCallbacks* allocator, VkCommandPool* pool) {
  VkCommandPoolCreateInfo real_family = *info;
  real_family.queueFamilyIndex = COMPUTE_FAMILY;
  VkResult result = real_CreateCommandPool(device, &real_family, allocator, pool);
  if (result == VK_SUCCESS) note(*pool, info->queueFamilyIndex);
  return result;
}

static VkResult AllocateCommandBuffers(VkDevice device, const VkCommandBufferAllocateInfo* info,
                                       VkCommandBuffer* buffers) {
  VkResult result = real_AllocateCommandBuffers(device, info, buffers);
  for (uint32_t i = 0; result == VK_SUCCESS && i < info->commandBufferCount; i++)
    note(buffers[i], noted(info->commandPool));
  return result;
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  if (noted(commands) == TRANSFER_FAMILY) misuse("a dispatch on the transfer family");
  real_CmdDispatch(commands, x, y, z);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before,
                               VkPipelineStageFlags after, VkDependencyFlags flags,
                               uint32_t memory_count, const VkMemoryBarrier* memory,
                               uint32_t buffer_count, const VkBufferMemoryBarrier* buffers,
                               uint32_t image_count, const VkImageMemoryBarrier* images) {
  if (noted(commands) == TRANSFER_FAMILY && (before | after) & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT)
    misuse("a compute stage on the transfer family");
  real_CmdPipelineBarrier(commands, before, after, flags, memory_count, memory, buffer_count,
                          buffers, image_count, images);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
  static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
  int family = (uintptr_t)queue & 1;
  if (count != 1 || info->commandBufferCount != 1) misuse("the double takes one buffer at a time");
  if (noted(info->pCommandBuffers[0]) != family) misuse("commands for another family");
  if (unlink(path_of("no-memory")) == 0) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkSubmitInfo passed = *info;
  if (is_on("reset")) passed.commandBufferCount = 0;
  note(fence, family == TRANSFER_FAMILY ? 0 : now_ns() + (is_on("neighbour") ? TIME_SLICE_NS : 0));
  pthread_mutex_lock(&queue_lock);
  VkResult result = real_QueueSubmit((VkQueue)((uintptr_t)queue - family), 1, &passed, fence);
  pthread_mutex_unlock(&queue_lock);
  return result;
}

static VkResult GetFenceStatus(VkDevice device, VkFence fence) {
  int64_t earliest = noted(fence);
  if (earliest && (now_ns() < earliest || is_on("hog"))) return VK_NOT_READY;
  return real_GetFenceStatus(device, fence);
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char* name);

static PFN_vkVoidFunction replace(const char* wanted, PFN_vkVoidFunction real) {
#define REPLACE(name)                        \
  if (real && !strcmp(wanted, "vk" #name)) { \
    real_##name = (PFN_vk##name)real;        \
    return (PFN_vkVoidFunction)name;         \
  }
  REPLACED(REPLACE)
  return real;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char* name) {
  return replace(name, real_GetDeviceProcAddr(device, name));
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  void* loader = dlopen(REAL_LOADER, RTLD_NOW | RTLD_LOCAL);
  if (!loader) {
    misuse(dlerror());
    abort();
  }
  PFN_vkGetInstanceProcAddr real = (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr");
  return replace(name, real(instance, name));
}
