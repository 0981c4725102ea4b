// The CUDA runtime: devices, memory, streams, events and graphs. Calls that are missing here reach the real one, and
// fail.
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "streams.h"

using namespace fakegpu;
using Lock = std::unique_lock<std::mutex>;           // `Lock(S.mutex), x` holds it for that one expression
using Mark = std::shared_ptr<std::atomic<int64_t>>;  // when a stream got there; 0 until then

struct CUgraph_st {  // the work of all its streams, in the order in which it was captured
  unsigned long long id;
  bool is_global, is_spoilt = false;
  std::shared_ptr<std::vector<Task>> tasks = std::make_shared<std::vector<Task>>();
};
struct CUuserObject_st {  // its destructor runs once no graph holds it
  std::shared_ptr<void> held;
};
struct CUgraphExec_st {
  std::shared_ptr<std::vector<Task>> tasks;
};
struct CUstream_st {
  int device, priority = 0;
  std::deque<Task> queue;  // its front is running
  bool has_thread = false, is_captured = false;
};
struct CUevent_st {
  Mark mark = std::make_shared<Mark::element_type>(1);
  bool is_captured = false;
};

namespace {
constexpr size_t QUEUE_DEPTH = 1024;  // as on a GPU, a launch into a full queue blocks
struct Device {
  int gpu;
  std::string uuid;
  int64_t capacity;
  Context* context = nullptr;
  std::vector<cudaStream_t> streams;
};
struct Block {
  size_t size;
  int device;
};  // device -1: pinned host memory
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Device> devices;
  std::map<const char*, Block, std::greater<>> blocks;
  std::map<const void*, const char*> kernel_names;
  cudaGraph_t capture = nullptr;  // one at a time
  std::set<std::string> loaded;   // kernels
  int loading = 0;                // threads that hold the context's lock
};
State& S = *new State;  // never destroyed: streams may outlive main
std::atomic<cudaError_t> sticky;
thread_local cudaError_t last_error;
thread_local int current;
thread_local bool has_current;
thread_local cudaStream_t configured;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t fail(cudaError_t error) { return error ? last_error = error : error; }
#define TRY(call) \
  if (cudaError_t error = (call)) return fail(error)

void find_devices() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  auto gpus = read_gpus();
  std::erase_if(gpus, [](const Gpu& gpu) { return gpu.utilization == -NO_PERMISSION; });
  auto add = [](const Gpu& gpu) { S.devices.push_back({gpu.index, gpu.uuid, gpu.total}); };
  if (!visible) std::ranges::for_each(gpus, add);
  std::istringstream list(visible ? visible : "");
  for (std::string entry; getline(list, entry, ',');) {
    size_t at = 0;
    while (at < gpus.size() && entry != std::to_string(at) && !(entry.size() > 4 && gpus[at].uuid.starts_with(entry)))
      at++;
    if (at == gpus.size()) break;
    add(gpus[at]);
  }
  pthread_atfork(nullptr, nullptr, [] { sticky = cudaErrorInitializationError; });
}

bool load_kernels() {
  if (!dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) return false;
  if (!dlopen("libfakegpu_kernels.so", RTLD_NOW)) fprintf(stderr, "fakegpu: %s\n", dlerror()), abort();
  return true;
}

cudaError_t init(int device = 0) {
  static std::atomic<bool> has_kernels = (find_devices(), false);
  if (sticky == cudaErrorInitializationError) return sticky;
  if (!has_kernels) has_kernels = load_kernels();
  return S.devices.empty()                   ? cudaErrorNoDevice
         : size_t(device) < S.devices.size() ? cudaSuccess
                                             : cudaErrorInvalidDevice;
}

// While a kernel is being loaded, other threads' calls wait.
void await_context() {
  Lock lock(S.mutex);
  S.changed.wait(lock, [&] { return !S.loading || sticky; });
}

// Most calls create the current device's context, as they really do.
cudaError_t enter(bool may_wait = true) {
  TRY(init());
  if (may_wait) await_context();
  Lock lock(S.mutex);
  if (Device& device = S.devices[current]; !device.context)
    device.context = open_context(device.gpu), device.streams.push_back(new CUstream_st{current});
  has_current = true;
  return sticky;
}

cudaError_t resolve(cudaStream_t& stream) {
  if (uintptr_t(stream) > uintptr_t(cudaStreamPerThread)) return await_context(), sticky;
  TRY(enter());
  Lock lock(S.mutex);
  return stream = S.devices[current].streams[0], cudaSuccess;
}

void break_context(const char* message) {
  fprintf(stderr, "fakegpu: device-side assert: %.*s\n", int(strcspn(message, "\n")), message);
  Lock(S.mutex), sticky = cudaErrorAssert, S.changed.notify_all();
}

void serve(cudaStream_t stream) {
  sigset_t all;
  sigfillset(&all), sigdelset(&all, SIGSEGV), pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (Lock lock(S.mutex);; S.changed.notify_all()) {
    S.changed.wait(lock, [&] { return !stream->queue.empty(); });
    Task task = std::move(stream->queue.front());
    lock.unlock();
    try {
      std::exchange(task, nullptr)();
    } catch (const std::exception& error) { break_context(error.what()); }
    lock.lock(), stream->queue.pop_front();
  }
}

cudaError_t enqueue(cudaStream_t stream, Task task) {
  Lock lock(S.mutex);
  if (stream->is_captured) return S.capture->tasks->push_back(std::move(task)), cudaSuccess;
  S.changed.wait(lock, [&] { return stream->queue.size() < QUEUE_DEPTH || sticky; });
  if (!std::exchange(stream->has_thread, true)) std::thread(serve, stream).detach();
  stream->queue.push_back(std::move(task)), S.changed.notify_all();
  return fail(sticky);
}

bool idle(cudaStream_t stream) { return Lock(S.mutex), stream->queue.empty() && !stream->is_captured; }

// A call that CUDA forbids during a capture spoils it, even from another thread.
cudaError_t spoil_capture_if(bool forbidden) {
  Lock lock(S.mutex);
  if (!S.capture || !forbidden) return cudaSuccess;
  return S.capture->is_spoilt = true, cudaErrorStreamCaptureUnsupported;
}

int64_t free_bytes(int device) {
  return std::max<int64_t>(0, S.devices[device].capacity - read_gpus().at(S.devices[device].gpu).used);
}

Mark mark(cudaStream_t stream) {
  auto reached = std::make_shared<Mark::element_type>(idle(stream) ? now() : 0);
  if (!*reached) enqueue(stream, [=] { *reached = now(); });
  return reached;
}

cudaError_t await(const Mark& reached) {
  Lock lock(S.mutex);
  S.changed.wait(lock, [&] { return *reached || sticky; });
  return fail(sticky);
}

void run_busy(cudaStream_t stream, const Task& kernel) {
  auto finish = [](Context* context) { context->last_ran = now(), context->running--; };
  std::unique_ptr<Context, decltype(finish)> context(S.devices[stream->device].context);
  context->running++;
  if (!sticky) kernel();
}

Block find(const void* pointer) {  // its size is 0 for pageable memory
  Lock lock(S.mutex);
  auto block = S.blocks.lower_bound(static_cast<const char*>(pointer));
  return block != S.blocks.end() && pointer < block->first + block->second.size ? block->second : Block{0, -1};
}

cudaError_t allocate(void** out, size_t size, int device) {
  TRY(enter());
  if (device >= 0 && int64_t(size) > free_bytes(device)) return fail(cudaErrorMemoryAllocation);
  *out = size ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : nullptr;
  if (*out == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (device >= 0) S.devices[device].context->bytes += size;
  return Lock(S.mutex), S.blocks[static_cast<char*>(*out)] = {size, device}, cudaSuccess;
}
}  // namespace

cudaError_t fakegpu::launch(cudaStream_t stream, Task kernel) {
  TRY(resolve(stream));
  return enqueue(stream, [stream, kernel = std::move(kernel)] { run_busy(stream, kernel); });
}

bool fakegpu::run_if_idle(cudaStream_t stream, const Task& kernel) {
  return !resolve(stream) && idle(stream) && (run_busy(stream, kernel), true);
}

void fakegpu::drain(int device) {
  std::vector<Mark> marks;
  for (cudaStream_t stream : (Lock(S.mutex), std::vector(S.devices[device].streams)))
    if (!stream->is_captured) marks.push_back(mark(stream));
  for (const Mark& reached : marks) await(reached);
}

void fakegpu::load(const std::string& kernel) {
  static const bool is_eager = getenv("CUDA_MODULE_LOADING") && !strcmp(getenv("CUDA_MODULE_LOADING"), "EAGER");
  if (is_eager || enter() || (Lock(S.mutex), !S.loaded.insert(kernel).second || S.capture)) return;
  Lock(S.mutex), S.loading++;
  drain(current);
  Lock(S.mutex), S.loading--, S.changed.notify_all();
}

extern "C" {
void fakegpu_load(const char* kernel) { load(kernel); }  // for tests: a kernel that is sure to be new

cudaError_t cudaGetLastError() { return sticky ? sticky.load() : std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return sticky ? sticky.load() : last_error; }
cudaError_t cudaDriverGetVersion(int* out) { return *out = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* out) {
  TRY(init());
  return *out = S.devices.size(), cudaSuccess;
}
cudaError_t cudaGetDevice(int* out) {
  TRY(init());
  return *out = current, cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  TRY(init(device));
  return current = device, enter(false), cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  TRY(enter());
  return drain(current), fail(sticky);
}
cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) { return *out = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr, int device) { return *out = 0, fail(init(device)); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, fail(init()); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  TRY(init(device));
  int gpu = S.devices[device].gpu;
  *out = {.name = "Fake GPU", .totalGlobalMem = size_t(S.devices[device].capacity)};
  std::string digits = S.devices[device].uuid.substr(strlen("GPU-"));
  std::erase(digits, '-');
  for (size_t i = 0; i < std::min<size_t>(16, digits.size() / 2); i++)
    out->uuid.bytes[i] = std::stoi(digits.substr(2 * i, 2), nullptr, 16);
  out->major = 8, out->multiProcessorCount = 108, out->warpSize = 32, out->pciBusID = gpu + 1;
  out->maxThreadsPerBlock = 1024, out->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, current); }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, -1); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaFree(void* pointer) {
  TRY(enter());
  auto [size, device] = find(pointer);
  if (!size) return cudaSuccess;
  drain(device < 0 ? current : device);
  if (device >= 0) S.devices[device].context->bytes -= size;
  Lock(S.mutex), S.blocks.erase(static_cast<char*>(pointer));
  return sticky || munmap(pointer, size), fail(sticky);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  TRY(enter());
  return *total = S.devices[current].capacity, *free = free_bytes(current), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  TRY(init());
  auto [size, device] = find(pointer);
  *out = {!size        ? cudaMemoryTypeUnregistered
          : device < 0 ? cudaMemoryTypeHost
                       : cudaMemoryTypeDevice,
          std::max(0, device)};
  return cudaSuccess;
}

// A copy to pageable memory waits for the stream. One from pageable memory is staged, and doesn't.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  TRY(resolve(stream));
  if (idle(stream)) return memmove(to, from, size), cudaSuccess;
  if (!find(from).size)
    return enqueue(stream, [=, staged = std::string((const char*)from, size)] { memcpy(to, staged.data(), size); });
  if (find(to).size) return enqueue(stream, [=] { memmove(to, from, size); });
  TRY(cudaStreamSynchronize(stream));
  return memcpy(to, from, size), cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t s) {
  return launch(s, [=] { memset(to, value, size); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int priority) {
  TRY(enter());
  return Lock(S.mutex), S.devices[current].streams.push_back(*out = new CUstream_st{current, priority}), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* out) {
  TRY(resolve(stream));
  return *out = stream->priority, cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  TRY(resolve(stream));
  return idle(stream) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(resolve(stream));
  TRY(spoil_capture_if(stream->is_captured));
  return await(mark(stream));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  TRY(resolve(stream));
  if (event->is_captured) return Lock(S.mutex), stream->is_captured = S.capture, cudaSuccess;
  Mark reached = std::atomic_load(&event->mark);
  return *reached ? cudaSuccess : enqueue(stream, [=] { await(reached); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  TRY(enter());
  return *out = new CUevent_st, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return await_context(), delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  TRY(resolve(stream));
  if ((event->is_captured = stream->is_captured)) return cudaSuccess;
  return std::atomic_store(&event->mark, mark(stream)), cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  await_context();
  TRY(sticky);
  bool is_global = (Lock(S.mutex), S.capture && S.capture->is_global);
  TRY(spoil_capture_if(is_global && capture_mode == cudaStreamCaptureModeGlobal));
  return *std::atomic_load(&event->mark) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(sticky);
  return await(std::atomic_load(&event->mark));
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  await_context();
  return *ms = (*to->mark - *from->mark) / 1e6, *from->mark && *to->mark ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures;
  TRY(resolve(stream));
  Lock lock(S.mutex);
  if (S.capture) return fail(cudaErrorIllegalState);
  S.capture = new CUgraph_st{++captures, mode == cudaStreamCaptureModeGlobal};
  return stream->is_captured = true, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  TRY(resolve(stream));
  Lock lock(S.mutex);
  if (!stream->is_captured) return fail(cudaErrorIllegalState);
  for (cudaStream_t joined : S.devices[stream->device].streams) joined->is_captured = false;
  *out = std::exchange(S.capture, nullptr);
  if (!(*out)->is_spoilt) return cudaSuccess;
  lock.unlock();
  return delete std::exchange(*out, nullptr), fail(cudaErrorStreamCaptureInvalidated);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  TRY(init());
  Lock lock(S.mutex);
  bool is_captured = uintptr_t(stream) > uintptr_t(cudaStreamPerThread) && stream->is_captured;
  *status = is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (is_captured && id) *id = S.capture->id;
  if (is_captured && graph) *graph = S.capture;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->tasks->size(), cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return *out = new CUgraphExec_st{graph->tasks}, cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return launch(stream, [tasks = graph->tasks] {
    for (const Task& task : *tasks) task();
  });
}
cudaError_t cudaUserObjectCreate(cudaUserObject_t* out, void* data, cudaHostFn_t destroy, unsigned, unsigned) {
  return *out = new CUuserObject_st{{data, destroy}}, cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) { return delete object, cudaSuccess; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned flags) {
  Lock(S.mutex), graph->tasks->push_back([held = object->held] {});
  return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(object, 1) : cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

// Compiled kernels can't run, except for that of torch.cuda._sleep, at 2 GHz.
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  Lock(S.mutex), S.kernel_names[kernel] = name;
}
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return configured = stream, 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = configured, cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** out, const void* kernel) { return *out = kernel, cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  const char* name = (Lock(S.mutex), S.kernel_names[kernel]);
  if (name && strstr(name, "spin_kernel"))
    return launch(
        stream, [time = std::chrono::nanoseconds(*(int64_t*)arguments[0] / 2)] { std::this_thread::sleep_for(time); });
  return fprintf(stderr, "fakegpu: cannot run the kernel %s\n", name), fail(cudaErrorNotSupported);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  return __cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

// CUPTI needs a real driver. Told that there is none, torch's profiler records only the host.
#define NO_CUPTI(name) \
  int cupti##name() { return 15; }  // CUPTI_ERROR_NOT_INITIALIZED
NO_CUPTI(GetVersion) NO_CUPTI(Subscribe) NO_CUPTI(ActivityRegisterCallbacks) NO_CUPTI(ActivityRegisterTimestampCallback)
NO_CUPTI(ActivityEnable) NO_CUPTI(ActivityDisable) NO_CUPTI(ActivitySetAttribute) NO_CUPTI(ActivityFlushAll)
NO_CUPTI(ActivityPushExternalCorrelationId) NO_CUPTI(ActivityPopExternalCorrelationId) NO_CUPTI(EnableCallback)
NO_CUPTI(ActivityEnableDriverApi) NO_CUPTI(ActivityEnableRuntimeApi) NO_CUPTI(ActivityEnableCudaEventDeviceTimestamps)

// The driver's API, as far as torch asks it.
int cuCtxGetCurrent(void** out) { return *out = has_current ? S.devices[current].context : nullptr, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = !init(device) && S.devices[device].context, 0;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return *out = (void*)+[] { return cudaErrorNotSupported; }, cudaSuccess;
}
}
