// The calls of the CUDA runtime, the driver and cuBLAS that torch and Triton make. It models devices, memory, streams
// and the documented rules of stream capture. Device memory is host memory, and kernels compute nothing: the Python
// half computes their values. `run` adds every other call as one that succeeds and does nothing.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

struct Capture {
  unsigned long long id;
  int device;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<CUstream_st*> streams;  // the one that began it, then those that joined
  size_t nodes = 0;
  bool is_invalid = false;
};

// The types behind CUDA's opaque handles.
struct CUstream_st {
  int device, priority;
  Capture* capture = nullptr;
};
struct CUevent_st {
  unsigned long long capture_id = 0;
};
struct CUgraph_st {
  size_t nodes;
};
struct CUmod_st {
  int device;
};
struct BlasHandle {
  cudaStream_t stream = nullptr;
};

namespace {

constexpr int kHost = -1, kUnknown = -2, kMostDevices = 16;

struct Allocation {
  size_t bytes;
  int device;
};

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// Never destroyed, since torch frees memory while the process exits.
auto& mutex = *new std::recursive_mutex;
auto& allocations = *new std::map<const char*, Allocation>;
auto& captures = *new std::map<unsigned long long, Capture>;
unsigned long long captures_begun;
size_t bytes_in_use[kMostDevices];
const pid_t first_process = getpid();

thread_local int current_device;
thread_local cudaError_t last_error;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local LaunchConfiguration next_launch;
// Between simulated_begin and simulated_end, Python answers for the values of this thread's launches.
thread_local bool python_computes;
thread_local long launches_since_begin, expected_count;

using Lock = std::lock_guard<std::recursive_mutex>;

long setting(const char* name) { return atol(getenv(name)); }
size_t total_bytes() { return static_cast<size_t>(atof(getenv("SIMULATED_GPU_GIB")) * (1 << 30)); }
bool is_forked() { return getpid() != first_process; }

bool has_values() {
  static const bool answer = setting("SIMULATED_GPU_VALUES");
  return answer;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

// The legacy and the per-thread default stream are small numbers, not pointers.
bool is_default(cudaStream_t stream) { return reinterpret_cast<size_t>(stream) <= 2; }
Capture* capture_of(cudaStream_t stream) { return is_default(stream) ? nullptr : stream->capture; }

cudaError_t spoil(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.is_invalid = true;
  return fail(error);
}

// For the calls that CUDA calls "potentially unsafe": whether one is allowed depends on two capture modes.
cudaError_t check_unsafe_call() {
  const Lock lock(mutex);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& [id, capture] : captures) {
    const bool is_own = capture.thread == std::this_thread::get_id();
    const bool both_global = capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (both_global || (is_own && capture.mode != cudaStreamCaptureModeRelaxed)) return spoil(capture);
  }
  return cudaSuccess;
}

cudaError_t check_grid(dim3 grid) {
  const bool fits = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536;
  return fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

void* allocate(size_t bytes, int device) {
  const Lock lock(mutex);
  bytes = bytes ? bytes : 1;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  allocations[static_cast<char*>(address)] = {bytes, device};
  if (device == kHost) return address;
  bytes_in_use[device] += bytes;
  madvise(address, bytes, MADV_DONTFORK);
  if (has_values()) memset(address, 0xff, bytes);  // NaN, so that reading what was never written shows
  return address;
}

int attribute(int name) {
  const int capability = setting("SIMULATED_GPU_CAPABILITY");
  const std::map<int, std::pair<int, int>> multiprocessors_and_shared_kib = {
      {75, {40, 64}}, {80, {108, 163}}, {86, {82, 99}}, {89, {128, 99}}, {90, {132, 227}}, {100, {148, 227}}};
  const auto [multiprocessors, shared_kib] = multiprocessors_and_shared_kib.at(capability);
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability % 10;
    case cudaDevAttrMultiProcessorCount: return multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    default: return 0;
  }
}

}  // namespace

extern "C" {

// ---- For the Python half ----

struct {
  long launches, replayed_launches, replays, captures, waits;
} simulated_counts;

void simulated_begin(long count) { python_computes = true, launches_since_begin = 0, expected_count = count; }

long simulated_end() {
  python_computes = false;
  return launches_since_begin;
}

unsigned long long simulated_capture_id(cudaStream_t stream) { return capture_of(stream) ? stream->capture->id : 0; }

// The device that owns an address, or kHost for pinned memory, or kUnknown.
int simulated_owner(const void* pointer) {
  const Lock lock(mutex);
  const char* address = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return kUnknown;
  const auto& [start, allocation] = *--after;
  return address < start + allocation.bytes ? allocation.device : kUnknown;
}

// Any work for a stream: a kernel, a copy or a memset.
cudaError_t simulated_launch(cudaStream_t stream) {
  const Lock lock(mutex);
  Capture* capture = capture_of(stream);
  if (capture && capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (capture) ++capture->nodes;
  if (!capture) ++simulated_counts.launches;
  ++launches_since_begin;
  return cudaSuccess;
}

static cudaError_t launch_kernel(dim3 grid, cudaStream_t stream) {
  if (has_values() && !python_computes) return fail(cudaErrorNotSupported);
  if (!is_default(stream) && stream->device != current_device) return fail(cudaErrorInvalidResourceHandle);
  if (cudaError_t error = check_grid(grid)) return error;
  return simulated_launch(stream);
}

// ---- Errors and versions ----

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotSupported: return "the simulated GPU cannot compute the values of this launch";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    default: return "invalid argument";
  }
}

const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION < 13000 ? 13000 : CUDA_VERSION, 0; }
int cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  int (*nothing)() = [] { return 0; };
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : reinterpret_cast<void*>(nothing);
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

// ---- Devices ----

int cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : setting("SIMULATED_GPU_COUNT");
  return 0;
}

cudaError_t cudaGetDevice(int* device) {
  if (is_forked()) return fail(cudaErrorInitializationError);
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= setting("SIMULATED_GPU_COUNT")) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, int name, int) { return *value = attribute(name), 0; }
int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0; }

int cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, getenv("SIMULATED_GPU_NAME"));
  card->totalGlobalMem = total_bytes();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->l2CacheSize = 50 << 20;
  return 0;
}

cudaError_t cudaDeviceSynchronize() {
  const Lock lock(mutex);
  for (auto& [id, capture] : captures) {
    if (capture.device == current_device) return spoil(capture);
  }
  ++simulated_counts.waits;
  return cudaSuccess;
}

// ---- Memory ----

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Lock lock(mutex);
  if (cudaError_t error = check_unsafe_call()) return error;
  if (bytes_in_use[current_device] + bytes > total_bytes()) return fail(cudaErrorMemoryAllocation);
  *address = allocate(bytes, current_device);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (cudaError_t error = check_unsafe_call()) return error;
  *address = allocate(bytes, kHost);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const Lock lock(mutex);
  const auto found = allocations.find(static_cast<char*>(address));
  if (found == allocations.end()) return cudaSuccess;
  if (cudaError_t error = check_unsafe_call()) return error;
  const auto [bytes, device] = found->second;
  if (device != kHost) bytes_in_use[device] -= bytes;
  // The addresses stay taken, so that a graph which still uses them is always caught.
  mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  allocations.erase(found);
  ++simulated_counts.waits;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_bytes();
  *free = *total - bytes_in_use[current_device];
  return 0;
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const int owner = simulated_owner(address);
  *attributes = {};
  if (owner == kHost) attributes->type = cudaMemoryTypeHost;
  if (owner >= 0) attributes->type = cudaMemoryTypeDevice, attributes->device = owner;
  return 0;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (has_values() && !python_computes && capture_of(stream)) return fail(cudaErrorNotSupported);
  if (cudaError_t error = simulated_launch(stream)) return error;
  if (capture_of(stream)) return cudaSuccess;
  if (!python_computes) {
    memmove(to, from, bytes);
  } else if (simulated_owner(to) < 0 && bytes <= sizeof expected_count) {
    memcpy(to, &expected_count, bytes);  // an op such as nonzero is asking its kernels how long its result is
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = check_unsafe_call()) return error;
  ++simulated_counts.waits;
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return has_values() && !python_computes ? fail(cudaErrorNotSupported) : simulated_launch(stream);
}

// ---- Streams and events. Work is done as it is launched, so there is never anything to wait for. ----

int cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{current_device, priority};
  return 0;
}

int cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreateWithPriority(stream, 0, 0); }
int cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamGetPriority(cudaStream_t stream, int* to) { return *to = is_default(stream) ? 0 : stream->priority, 0; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return capture_of(stream) ? spoil(*stream->capture) : check_unsafe_call();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Lock lock(mutex);
  ++simulated_counts.waits;
  return cudaStreamQuery(stream);
}

int cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, 0; }
int cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
int cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return *milliseconds = 1, 0; }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->capture_id ? fail(cudaErrorCapturedEvent) : check_unsafe_call();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Lock lock(mutex);
  ++simulated_counts.waits;
  return cudaEventQuery(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (is_forked()) return fail(cudaErrorInitializationError);
  if (capture_of(stream) && stream->capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  event->capture_id = simulated_capture_id(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Lock lock(mutex);
  if (capture_of(stream)) {
    const bool is_allowed = event->capture_id == stream->capture->id || flags == cudaEventWaitExternal;
    return is_allowed ? cudaSuccess : spoil(*stream->capture, cudaErrorStreamCaptureIsolation);
  }
  const auto found = captures.find(event->capture_id);
  if (found == captures.end()) return cudaSuccess;
  if (is_default(stream)) return spoil(found->second, cudaErrorStreamCaptureImplicit);
  stream->capture = &found->second;
  stream->capture->streams.push_back(stream);
  return cudaSuccess;
}

// ---- Graphs ----

int cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Lock lock(mutex);
  if (is_default(stream) || stream->capture) return fail(cudaErrorStreamCaptureUnsupported);
  const unsigned long long id = ++captures_begun;
  stream->capture = &(captures[id] = {id, stream->device, mode, std::this_thread::get_id(), {stream}});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Lock lock(mutex);
  *graph = nullptr;
  if (!capture_of(stream)) return fail(cudaErrorIllegalState);
  const Capture capture = *stream->capture;
  for (cudaStream_t member : capture.streams) member->capture = nullptr;
  captures.erase(capture.id);
  if (capture.is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st{capture.nodes};
  ++simulated_counts.captures;
  return cudaSuccess;
}

int cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  if (!capture_of(stream)) return 0;
  *status = stream->capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return 0;
}

int cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                             cudaGraph_t* graph, void**, void**, size_t* dependencies) {
  static CUgraph_st unfinished;
  if (id) *id = simulated_capture_id(stream);
  if (graph) *graph = &unfinished;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(cudaGraph_t graph, void*, size_t* nodes) { return *nodes = graph->nodes, 0; }
int cudaGraphInstantiateWithFlags(cudaGraph_t* executable, cudaGraph_t graph, long) { return *executable = graph, 0; }

cudaError_t cudaGraphLaunch(cudaGraph_t graph, cudaStream_t stream) {
  const Lock lock(mutex);
  if (capture_of(stream)) return spoil(*stream->capture);
  ++simulated_counts.replays;
  simulated_counts.replayed_launches += graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraph_t) {
  return is_forked() ? fail(cudaErrorInitializationError) : check_unsafe_call();
}

// ---- torch's kernels ----

void** __cudaRegisterFatBinary(void*) { return new void*; }
int __cudaGetKernel(void** kernel, void* function) { return *kernel = function, 0; }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = next_launch.grid, *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes, *stream = next_launch.stream;
  return 0;
}

int __cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t, cudaStream_t on) { return launch_kernel(grid, on); }
int cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t, cudaStream_t on) { return launch_kernel(grid, on); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* launch) { return launch_kernel(launch->gridDim, launch->stream); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 4, 0; }

int cudaFuncGetAttributes(cudaFuncAttributes* kernel, void*) {
  // Field by field, since the caller's struct may be of an older CUDA, and shorter.
  kernel->sharedSizeBytes = kernel->constSizeBytes = kernel->localSizeBytes = 0;
  kernel->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  kernel->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = setting("SIMULATED_GPU_CAPABILITY");
  return 0;
}

// ---- cuBLAS: one launch for each product ----

int cublasCreate_v2(BlasHandle** handle) { return *handle = new BlasHandle, check_unsafe_call() != cudaSuccess; }
int cublasLtCreate(BlasHandle** handle) { return cublasCreate_v2(handle); }
int cublasSetStream_v2(BlasHandle* handle, cudaStream_t stream) { return handle->stream = stream, 0; }

#define PRODUCT(name) \
  int name(BlasHandle* handle) { return launch_kernel({}, handle->stream) != cudaSuccess; }
PRODUCT(cublasGemmEx) PRODUCT(cublasGemmStridedBatchedEx) PRODUCT(cublasSgemmEx) PRODUCT(cublasDotEx)
PRODUCT(cublasSgemm_v2) PRODUCT(cublasSgemmStridedBatched) PRODUCT(cublasSgemv_v2) PRODUCT(cublasSdot_v2)
PRODUCT(cublasDgemm_v2) PRODUCT(cublasDgemmStridedBatched) PRODUCT(cublasDgemv_v2) PRODUCT(cublasDdot_v2)

using Unused = void*;
int cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                   Unused, Unused, size_t, cudaStream_t stream) {
  return launch_kernel({}, stream) != cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int, Unused, int* found) {
  return *found = 1, 0;
}

// ---- The driver, for Triton and for the kernels that torch compiles as it runs ----

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(1L + current_device), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return *active = 1, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* to, CUdevice_attribute name, CUdevice) { return *to = attribute(name), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return *module = new CUmod_st{current_device}, CUDA_SUCCESS; }

// NVRTC asks for the driver's private tables, to cache what it compiles, and does without them if it is refused.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? attribute(cudaDevAttrMaxThreadsPerBlock) : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* device_pointer, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(device_pointer) = address;
  return simulated_owner(reinterpret_cast<void*>(address)) == kUnknown ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  if (reinterpret_cast<CUmodule>(function)->device != current_device) return CUDA_ERROR_INVALID_HANDLE;
  const cudaError_t earlier = last_error, error = launch_kernel({x, y, z}, stream);
  last_error = earlier;  // which belongs to the runtime
  return CUresult(error);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ, 0, 0, 0, 0, launch->hStream,
                        nullptr, nullptr);
}

}  // extern "C"
