// Stands in for CUDA's driver, runtime and libraries. The card's memory is the host's, every stream
// has always finished, and a kernel is only counted. stand_in.py makes all other calls succeed.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda.h"
#include "driver_types.h"

// cuda.h renames some functions and declares all, so each is defined here under its symbol alone.
#define CALL(name, ...)                       \
  int stand_in_##name(__VA_ARGS__) asm(#name); \
  int stand_in_##name(__VA_ARGS__)
#define GIVES(name, type, value) CALL(name, type *result) { *result = (value); return 0; }

// In the order of `Counts` in stand_in.py.
enum { LAUNCHES, FILLS, UPLOADS, DOWNLOADS, WAITS, UPLOADED, DOWNLOADED, KINDS };
long stand_in_counts[KINDS];

static int count(int kind, long amount) {
  __atomic_add_fetch(&stand_in_counts[kind], amount, __ATOMIC_RELAXED);
  return 0;
}

// The card, which is like an A100.

static const size_t MEMORY = 24ul << 30;
static const int ATTRIBUTES[CU_DEVICE_ATTRIBUTE_MAX] = {
#define IS(name) [CU_DEVICE_ATTRIBUTE_##name]
    IS(COMPUTE_CAPABILITY_MAJOR) = 8,
    IS(MULTIPROCESSOR_COUNT) = 108,
    IS(WARP_SIZE) = 32,
    IS(MAX_THREADS_PER_BLOCK) = 1024,
    IS(MAX_THREADS_PER_MULTIPROCESSOR) = 2048,
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR) = 32,
    IS(MAX_BLOCK_DIM_X) = 1024,
    IS(MAX_BLOCK_DIM_Y) = 1024,
    IS(MAX_BLOCK_DIM_Z) = 64,
    IS(MAX_GRID_DIM_X) = 0x7fffffff,
    IS(MAX_GRID_DIM_Y) = 0xffff,
    IS(MAX_GRID_DIM_Z) = 0xffff,
    IS(MAX_REGISTERS_PER_BLOCK) = 1 << 16,
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR) = 1 << 16,
    IS(MAX_SHARED_MEMORY_PER_BLOCK) = 48 << 10,
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = 163 << 10,
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 164 << 10,
    IS(TOTAL_CONSTANT_MEMORY) = 64 << 10,
    IS(L2_CACHE_SIZE) = 40 << 20,
    IS(TEXTURE_ALIGNMENT) = 512,
    IS(CLOCK_RATE) = 1410000,
    IS(MEMORY_CLOCK_RATE) = 1215000,
    IS(GLOBAL_MEMORY_BUS_WIDTH) = 5120,
    IS(UNIFIED_ADDRESSING) = 1,
};

static int attribute(int *value, unsigned which) {
  *value = which < CU_DEVICE_ATTRIBUTE_MAX ? ATTRIBUTES[which] : 0;
  return 0;
}

static int describe(struct cudaDeviceProp *card) {
  *card = (struct cudaDeviceProp){
      .name = "Stand-in",
      .totalGlobalMem = MEMORY,
#define OF(name) ATTRIBUTES[CU_DEVICE_ATTRIBUTE_##name]
      .major = OF(COMPUTE_CAPABILITY_MAJOR),
      .multiProcessorCount = OF(MULTIPROCESSOR_COUNT),
      .warpSize = OF(WARP_SIZE),
      .maxThreadsPerBlock = OF(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = OF(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {OF(MAX_BLOCK_DIM_X), OF(MAX_BLOCK_DIM_Y), OF(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {OF(MAX_GRID_DIM_X), OF(MAX_GRID_DIM_Y), OF(MAX_GRID_DIM_Z)},
      .regsPerBlock = OF(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = OF(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = OF(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = OF(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = OF(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = OF(L2_CACHE_SIZE),
      .clockRate = OF(CLOCK_RATE),
      .memoryClockRate = OF(MEMORY_CLOCK_RATE),
      .memoryBusWidth = OF(GLOBAL_MEMORY_BUS_WIDTH),
  };
  return 0;
}

static int cards(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return !visible || *visible;
}

GIVES(cuDeviceGetCount, int, cards())
GIVES(cudaGetDeviceCount, int, cards())
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cudaGetDevice, int, 0)
GIVES(cuDeviceTotalMem_v2, size_t, MEMORY)
GIVES(cuDriverGetVersion, int, 12080)
GIVES(cudaDriverGetVersion, int, 12080)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
CALL(cuDeviceGetAttribute, int *value, int which) { return attribute(value, which); }
CALL(cudaDeviceGetAttribute, int *value, int which) { return attribute(value, which); }
CALL(cudaGetDeviceProperties, struct cudaDeviceProp *card) { return describe(card); }
CALL(cudaGetDeviceProperties_v2, struct cudaDeviceProp *card) { return describe(card); }
CALL(cuDeviceGetName, char *name) { strcpy(name, "Stand-in"); return 0; }
CALL(cuDeviceGetPCIBusId, char *address) { strcpy(address, "0000:0B:00.0"); return 0; }
CALL(cuMemGetInfo_v2, size_t *unused, size_t *all) { *unused = *all = MEMORY; return 0; }
CALL(cuDeviceComputeCapability, int *major, int *minor) {
  *major = OF(COMPUTE_CAPABILITY_MAJOR), *minor = 0;
  return 0;
}

// Contexts, streams and other handles.

static char context;
static __thread void *current;

GIVES(cuDevicePrimaryCtxRetain, void *, &context)
GIVES(cuCtxGetCurrent, void *, current)
GIVES(cuEventElapsedTime, float, 1)
CALL(cuCtxSetCurrent, void *chosen) { current = chosen; return 0; }
CALL(cuStreamGetCtx, void *stream, void **result) { *result = &context; return 0; }
CALL(cuStreamIsCapturing, void *stream, int *status) { return *status = 0; }
CALL(cuDevicePrimaryCtxGetState, int card, int *flags, int *active) { return *flags = *active = 0; }
CALL(cuCtxGetStreamPriorityRange, int *least, int *most) { return *least = *most = 0; }
CALL(cudaDeviceGetStreamPriorityRange, int *least, int *most) { return *least = *most = 0; }

#define MAKES(name) GIVES(name, void *, calloc(1, 64))
MAKES(cuStreamCreate) MAKES(cuStreamCreateWithPriority) MAKES(cuEventCreate)
MAKES(cuModuleLoad) MAKES(cuModuleLoadData) MAKES(cuModuleLoadDataEx) MAKES(cuModuleLoadFatBinary)
MAKES(cuModuleGetFunction) MAKES(cuFuncGetModule)
MAKES(cublasCreate_v2) MAKES(cublasLtCreate) MAKES(cudnnCreate)
void *__cudaRegisterFatBinary(void) { return calloc(1, 64); }

CALL(cuCtxSynchronize) { return count(WAITS, 1); }
CALL(cuStreamSynchronize) { return count(WAITS, 1); }
CALL(cuEventSynchronize) { return count(WAITS, 1); }
CALL(cuLaunchHostFunc, void *stream, CUhostFn call, void *data) { call(data); return 0; }
CALL(cuStreamAddCallback, CUstream stream, CUstreamCallback call, void *data) {
  call(stream, CUDA_SUCCESS, data);
  return 0;
}
CALL(cudaStreamAddCallback, CUstream stream, CUstreamCallback call, void *data) {
  return stand_in_cuStreamAddCallback(stream, call, data);
}

// Memory. The card leaves large blocks untouched, so that they take none of the host's.

static const size_t SMALL = 4096;
static const void *flag;  // The last that the host gave the card, until a kernel might overwrite it.

static int allocate(void **result, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *result = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *result == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

static int copy(void *to, const void *from, size_t size, enum cudaMemcpyKind way) {
  if (way != cudaMemcpyDeviceToDevice || size <= SMALL) memmove(to, from, size);
  if (way == cudaMemcpyDeviceToDevice) return count(FILLS, 1);
  if (way == cudaMemcpyHostToDevice) {
    if (size == 1) flag = to;
    return count(UPLOADS, 1) + count(UPLOADED, size);
  }
  // A flag that a kernel should have computed is false, so that every loop ends.
  if (size == 1 && from != flag) *(char *)to = 0;
  return count(DOWNLOADS, 1) + count(DOWNLOADED, size);
}

#define ALLOCATES(name) CALL(name, void **result, size_t size) { return allocate(result, size); }
ALLOCATES(cuMemAlloc_v2) ALLOCATES(cuMemHostAlloc) ALLOCATES(cudaMalloc)

#define COPIES(name, way) \
  CALL(name, void *to, void *from, size_t size) { return copy(to, from, size, cudaMemcpy##way); }
COPIES(cuMemcpyHtoD_v2, HostToDevice) COPIES(cuMemcpyHtoDAsync_v2, HostToDevice)
COPIES(cuMemcpyDtoH_v2, DeviceToHost) COPIES(cuMemcpyDtoHAsync_v2, DeviceToHost)
COPIES(cuMemcpyDtoD_v2, DeviceToDevice) COPIES(cuMemcpyDtoDAsync_v2, DeviceToDevice)
CALL(cudaMemcpyAsync, void *to, void *from, size_t size, int way) {
  return copy(to, from, size, way);
}

#define FILLS_WITH(name, type)                              \
  CALL(name, type *to, type value, size_t length) {         \
    while (length && length <= SMALL) to[--length] = value; \
    return count(FILLS, 1);                                 \
  }
FILLS_WITH(cuMemsetD8_v2, char) FILLS_WITH(cuMemsetD8Async, char) FILLS_WITH(cudaMemsetAsync, char)
FILLS_WITH(cuMemsetD32_v2, int) FILLS_WITH(cuMemsetD32Async, int)

CALL(cuModuleGetGlobal_v2, void **result, size_t *size) {
  size_t room = 64 << 20;  // XLA puts each constant of a program in one.
  if (size) *size = room;
  return result ? allocate(result, room) : 0;
}

CALL(cuPointerGetAttribute, void *result, int which) {
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(void **)result = &context;
  else *(int *)result = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  return 0;
}

// Kernels. A call of cuBLAS or cuDNN counts as one.

#define LAUNCH(name) CALL(name) { flag = NULL; return count(LAUNCHES, 1); }
LAUNCH(cuLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cublasLtMatmul)
LAUNCH(cublasSgemv_v2) LAUNCH(cublasSgemm_v2) LAUNCH(cublasSgemmEx) LAUNCH(cublasGemmEx)
LAUNCH(cublasSgemmBatched) LAUNCH(cublasSgemmStridedBatched)
LAUNCH(cublasGemmBatchedEx) LAUNCH(cublasGemmStridedBatchedEx)

GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
CALL(cuOccupancyMaxPotentialBlockSize, int *blocks, int *threads) {
  *blocks = 2 * OF(MULTIPROCESSOR_COUNT), *threads = OF(MAX_THREADS_PER_BLOCK);
  return 0;
}
CALL(cuFuncGetAttribute, int *value, int which) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? OF(MAX_THREADS_PER_BLOCK) : 0;
  return 0;
}
CALL(cudaFuncGetAttributes, struct cudaFuncAttributes *kernel) {
  *kernel = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = OF(MAX_THREADS_PER_BLOCK), .ptxVersion = 80, .binaryVersion = 80};
  return 0;
}

CALL(cublasGetMathMode, void *handle, int *mode) { return *mode = 0; }
CALL(cublasGetPointerMode_v2, void *handle, int *mode) { return *mode = 0; }
CALL(cublasGetProperty, int which, int *value) { *value = which ? 11 : CUDA_VERSION / 1000; return 0; }
CALL(cudnnGetProperty, int which, int *value) { *value = which ? 9 : CUDNN; return 0; }
size_t cudnnGetVersion(void) { return CUDNN == 8 ? 8909 : 90909; }
