// A stand-in for a GPU: a CUDA driver that computes nothing.
//
// The real torch and the real Triton run on it. Its memory is only addresses, and whatever is read back is zero. So it
// can show that a path runs, fits and does not wait for the device, and it shows nothing about numbers or speed.
//
// It enforces three sets of rules, each in one place below: a card's memory, the limits of a launch, and what a graph
// capture forbids. start.py adds the rest of NVIDIA's functions.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if CUDART_VERSION / 1000 != 13
#error "The stand-in needs the headers of CUDA 13. A newer Triton has them."
#endif

#define KiB 1024ul
#define MiB (1024 * KiB)

// ---- What the tests read. checks.py lists the same fields.

struct {
  atomic_long triton_launches;  // made by the host, one by one
  atomic_long captures;
  atomic_long replays;
  atomic_long replayed_triton_launches;
  atomic_long syncs;        // the host waited for all the work that it had queued
  atomic_long event_waits;  // it waited only for the work before an event
  atomic_long broken_captures;
} stand_in_counts;

// ---- Errors. The runtime both returns one and remembers it.

static _Thread_local cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidConfiguration) return "the launch is beyond the card's limits";
  if (error == cudaErrorStreamCaptureUnsupported) return "that is not allowed during a capture";
  if (error == cudaErrorStreamCaptureInvalidated) return "an earlier error broke the capture";
  return "invalid argument";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Most of the API answers through a pointer.
#define ANSWER(pointer, value) (*(pointer) = (value), 0)

// The driver's errors have the same numbers as the runtime's.
CUresult cuGetErrorString(CUresult error, const char** text) { return ANSWER(text, cudaGetErrorString((int)error)); }

// ---- The cards

typedef struct {
  const char* name;
  int major, minor, multiprocessors;
  size_t shared_memory;  // the most that one block may ask for
  size_t memory;
} Card;

static const Card CARDS[] = {
    {"h100", 9, 0, 132, 227 * KiB, 81000 * MiB},
    {"rtx4090", 8, 9, 128, 99 * KiB, 24000 * MiB},
    {"t4", 7, 5, 40, 64 * KiB, 15000 * MiB},
};
static Card card;

__attribute__((constructor)) static void choose_card(void) {
  const char* name = getenv("STAND_IN_CARD");
  for (size_t i = 0; name && i < sizeof CARDS / sizeof *CARDS; i++)
    if (strcmp(name, CARDS[i].name) == 0) card = CARDS[i];
  if (!card.name) fputs("STAND_IN_CARD names no card of driver.c\n", stderr), exit(1);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = card.major,
      .minor = card.minor,
      .multiProcessorCount = card.multiprocessors,
      .totalGlobalMem = card.memory,
      .sharedMemPerBlock = 48 * KiB,
      .sharedMemPerBlockOptin = card.shared_memory,
      .sharedMemPerMultiprocessor = card.shared_memory,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1024,
      .maxBlocksPerMultiProcessor = 16,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
  };
  snprintf(properties->name, sizeof properties->name, "Stand-in for %s", card.name);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp all;
  cudaGetDeviceProperties(&all, device);
  const int values[cudaDevAttrMax] = {
      [cudaDevAttrComputeCapabilityMajor] = all.major,
      [cudaDevAttrComputeCapabilityMinor] = all.minor,
      [cudaDevAttrMultiProcessorCount] = all.multiProcessorCount,
      [cudaDevAttrMaxSharedMemoryPerBlock] = all.sharedMemPerBlock,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = all.sharedMemPerBlockOptin,
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = all.sharedMemPerMultiprocessor,
      [cudaDevAttrMaxRegistersPerBlock] = all.regsPerBlock,
      [cudaDevAttrWarpSize] = all.warpSize,
      [cudaDevAttrMaxThreadsPerBlock] = all.maxThreadsPerBlock,
      [cudaDevAttrMaxGridDimX] = all.maxGridSize[0],
  };
  return ANSWER(value, attribute < cudaDevAttrMax ? values[attribute] : 0);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return (int)cudaDeviceGetAttribute(value, (int)attribute, device);
}

// ---- Graph capture. A capture notes down one stream's work, and runs none of it.

typedef struct {
  long triton_launches;
} Graph;

static struct {
  cudaStream_t stream;  // NULL while nothing is being captured
  pthread_t thread;
  enum cudaStreamCaptureMode mode;
  bool is_broken;
  Graph graph;
} capture;

// torch's allocator relaxes this around its own calls of cudaMalloc.
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static bool is_captured(cudaStream_t stream) { return capture.stream && stream == capture.stream; }
static bool this_thread_captures(void) { return capture.stream && pthread_equal(capture.thread, pthread_self()); }

static cudaError_t break_capture(const char* cause) {
  fprintf(stderr, "The stand-in refuses this during a capture: %s\n", cause);
  stand_in_counts.broken_captures += !capture.is_broken;
  capture.is_broken = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

// Rule: the host cannot wait for work that is only being noted down.
static cudaError_t wait_for(cudaStream_t stream) {
  if (is_captured(stream)) return break_capture("a sync");
  stand_in_counts.syncs++;
  return cudaSuccess;
}

// Rule: a call that may touch any stream, such as an allocation, is refused unless the capture's mode allows it.
static cudaError_t unsafe_call(const char* name) {
  if (!capture.stream || thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  bool binds_this_thread = this_thread_captures() && capture.mode != cudaStreamCaptureModeRelaxed;
  bool binds_all = capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return binds_this_thread || binds_all ? break_capture(name) : cudaSuccess;
}

// Rule: all of the work goes to the captured stream. CUDA would run any other at once, and leave it out of the replays.
static cudaError_t enqueue(cudaStream_t stream) {
  if (this_thread_captures() && !is_captured(stream)) return break_capture("work on another stream");
  return is_captured(stream) && capture.is_broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

// Rule: a graph does not copy from or to the host. A replay would use that address long after it was freed.
static cudaError_t enqueue_host_copy(cudaStream_t stream) {
  return is_captured(stream) ? break_capture("a copy from or to the host") : enqueue(stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (!stream || capture.stream) return fail(cudaErrorStreamCaptureUnsupported);
  capture = (typeof(capture)){.stream = stream, .thread = pthread_self(), .mode = mode};
  stand_in_counts.captures++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!is_captured(stream)) return fail(cudaErrorInvalidValue);
  capture.stream = NULL;
  if (capture.is_broken) return *graph = NULL, fail(cudaErrorStreamCaptureInvalidated);
  return ANSWER(graph, memcpy(malloc(sizeof(Graph)), &capture.graph, sizeof(Graph)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  if (!is_captured(stream)) return ANSWER(status, cudaStreamCaptureStatusNone);
  return ANSWER(status, capture.is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return (int)cudaStreamIsCapturing(stream, (void*)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** last_nodes,
                                     const cudaGraphEdgeData** edges, size_t* n_last_nodes) {
  if (id) *id = stand_in_counts.captures;
  if (graph) *graph = (cudaGraph_t)&capture.graph;
  if (n_last_nodes) *n_last_nodes = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  enum cudaStreamCaptureMode before = thread_mode;
  thread_mode = *mode;
  return ANSWER(mode, before);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) { return ANSWER(count, 1); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return ANSWER(executable, (cudaGraphExec_t)graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  stand_in_counts.replays++;
  stand_in_counts.replayed_triton_launches += ((Graph*)executable)->triton_launches;
  return enqueue(stream);
}

// ---- Waiting

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for(capture.stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return unsafe_call(__func__); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  stand_in_counts.event_waits++;
  return unsafe_call(__func__);
}

// ---- Memory. The device's is mapped with no access, so it costs nothing, and the host crashes if it touches any.

typedef struct Block {
  char* start;
  size_t size;
  enum cudaMemoryType kind;  // on the device, or pinned on the host
  struct Block* next;
} Block;

static Block* blocks;
static size_t used = 500 * MiB;  // about what a context and cuBLAS take on a real card
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

// Rule: the device's blocks fit in the card.
static cudaError_t allocate(void** pointer, size_t size, enum cudaMemoryType kind) {
  bool on_device = kind == cudaMemoryTypeDevice;
  int access = on_device ? PROT_NONE : PROT_READ | PROT_WRITE;
  pthread_mutex_lock(&memory_lock);
  bool fits = !on_device || size <= card.memory - used;
  char* start = fits ? mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : MAP_FAILED;
  if (start != MAP_FAILED) {
    Block* block = malloc(sizeof(Block));
    *block = (Block){start, size, kind, blocks};
    blocks = block;
    used += on_device ? size : 0;
  }
  pthread_mutex_unlock(&memory_lock);
  return start == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : ANSWER(pointer, start);
}

// The link that leads to the block with this address, or else the list's end.
static Block** link_to(const char* address) {
  Block** link = &blocks;
  while (*link && !((*link)->start <= address && address < (*link)->start + (*link)->size)) link = &(*link)->next;
  return link;
}

static cudaError_t release(void* pointer) {
  pthread_mutex_lock(&memory_lock);
  Block **link = link_to(pointer), *block = *link;
  if (block) {
    *link = block->next;
    used -= block->kind == cudaMemoryTypeDevice ? block->size : 0;
    munmap(block->start, block->size);
    free(block);
    stand_in_counts.syncs++;  // a real card first finishes whatever might use it
  }
  pthread_mutex_unlock(&memory_lock);
  return cudaSuccess;
}

static enum cudaMemoryType kind_of(const void* address) {
  pthread_mutex_lock(&memory_lock);
  Block* block = *link_to(address);
  enum cudaMemoryType kind = block ? block->kind : cudaMemoryTypeUnregistered;
  pthread_mutex_unlock(&memory_lock);
  return kind;
}

// `a ?: b` is the first of the two that is an error.
cudaError_t cudaMalloc(void** pointer, size_t size) {
  return unsafe_call(__func__) ?: allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return unsafe_call(__func__) ?: allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) { return unsafe_call(__func__) ?: release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return unsafe_call(__func__) ?: release(pointer); }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *total = card.memory;
  return ANSWER(available, card.memory - used);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* address) {
  return ANSWER(attributes, (struct cudaPointerAttributes){.type = kind_of(address)});
}

// Triton asks this of every pointer that a kernel is given, and so refuses a tensor on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (kind_of((void*)address) == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  return ANSWER((CUdeviceptr*)value, address);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) return enqueue(stream);
  if (kind != cudaMemcpyDeviceToHost) return enqueue_host_copy(stream);
  memset(to, 0, size);
  bool is_pinned = kind_of(to) == cudaMemoryTypeHost;  // a copy to any other memory waits, in spite of its name
  return enqueue_host_copy(stream) ?: is_pinned ? cudaSuccess : wait_for(stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) { return enqueue(stream); }

// ---- Launches

// Rule: the grid, the block and the shared memory are within the card's limits.
static cudaError_t launch(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
  bool grid_fits = grid.x && grid.y && grid.z && grid.x <= 2147483647 && grid.y <= 65535 && grid.z <= 65535;
  bool block_fits = block.x * block.y * block.z <= 1024 && shared_memory <= card.shared_memory;
  return grid_fits && block_fits ? enqueue(stream) : fail(cudaErrorInvalidConfiguration);
}

// Of all that runs here, only Triton launches this way.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
  dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  dim3 block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  if (is_captured(config->hStream)) capture.graph.triton_launches++;
  else stand_in_counts.triton_launches++;
  cudaError_t earlier = last_error, error = launch(grid, block, config->sharedMemBytes, config->hStream);
  last_error = earlier;  // only the runtime's functions remember an error, and this is one of the driver's
  return (int)error;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_memory,
                             cudaStream_t stream) {
  return launch(grid, block, shared_memory, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return launch(config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
}

// nvcc turns `kernel<<<...>>>` into a push, a pop and a launch. The first already has all that there is to check.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
  return launch(grid, block, shared_memory, stream);
}

static _Thread_local cudaStream_t matmul_stream;

int cublasCreate_v2(void** handle) { return unsafe_call(__func__) ?: ANSWER(handle, malloc(1)); }
int cublasSetStream_v2(void* handle, cudaStream_t stream) { return ANSWER(&matmul_stream, stream); }
int stand_in_matmul(void) { return enqueue(matmul_stream); }  // start.py has each of cuBLAS's matmuls call it

// torch takes cuBLASLt for some matmuls. Only the last argument of each of these two matters here.
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* matmul, void* a_layout, void* b_layout, void* c_layout,
                                   void* d_layout, void* preference, int n_wanted, void* found, int* n_found) {
  return ANSWER(n_found, 1);
}
int cublasLtMatmul(void* handle, void* matmul, void* alpha, void* a, void* a_layout, void* b, void* b_layout,
                   void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm, void* workspace,
                   size_t workspace_size, cudaStream_t stream) {
  return enqueue(stream);
}

// ---- Answers that torch and Triton need, and that no rule depends on. A handle only has to differ from the others.

cudaError_t cudaGetDeviceCount(int* count) { return ANSWER(count, 1); }
cudaError_t cudaGetDevice(int* device) { return ANSWER(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return ANSWER(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return ANSWER(version, CUDART_VERSION); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { return ANSWER(event, malloc(1)); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, ANSWER(most, -1); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return ANSWER(stream, malloc(1));
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* kernel) {
  int version = 10 * card.major + (card.minor < 6 ? card.minor : 6);  // torch has no code for sm_89, which runs sm_86's
  struct cudaFuncAttributes answer = {.maxThreadsPerBlock = 1024, .ptxVersion = version, .binaryVersion = version};
  return ANSWER(attributes, answer);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n_blocks, const void* kernel, int block_size,
                                                                   size_t shared_memory, unsigned flags) {
  return ANSWER(n_blocks, 1);
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  return found ? ANSWER(found, cudaDriverEntryPointSuccess) : cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return ANSWER(version, CUDART_VERSION); }
CUresult cuDeviceGetCount(int* count) { return ANSWER(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int number) { return ANSWER(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return ANSWER(device, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return ANSWER(context, (CUcontext)&card); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) { return ANSWER(is_active, 1); }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return ANSWER(module, malloc(1)); }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule from, const char* name) { return ANSWER(kernel, malloc(1)); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  return ANSWER(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

int nvmlDeviceGetCount_v2(unsigned* count) { return ANSWER(count, 1); }
int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, void* processes) { return ANSWER(count, 0); }
