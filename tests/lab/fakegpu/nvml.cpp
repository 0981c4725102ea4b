// The part of NVML that torch and monitors read. A function that is missing here is missing as on an old driver.
#include <cstdio>
#include <utility>

#include "machine.h"

using namespace fakegpu;

namespace {
enum { OK = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
using Handle = uintptr_t;  // the GPU's index plus one
struct Process {
  unsigned pid;
  uint64_t bytes;
  unsigned gpu_instance, compute_instance;
};
struct Memory {
  uint64_t total, free, used;
};
struct MemoryV2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};

int text(char* out, unsigned size, const std::string& value) {
  return unsigned(snprintf(out, size, "%s", value.c_str())) < size ? OK : INSUFFICIENT_SIZE;
}

int reading(int value, unsigned* out, int scale = 1) { return value < 0 ? -value : (*out = value * scale, OK); }

// The driver's own share, which only the first version of the memory call counts as used.
uint64_t reserved(const Gpu& gpu) { return gpu.total / 160; }

int init() { return read_gpus().empty() ? DRIVER_NOT_LOADED : OK; }
}  // namespace

#define FIND_GPU                                                   \
  auto gpus = read_gpus();                                         \
  if (handle < 1 || handle > gpus.size()) return INVALID_ARGUMENT; \
  const Gpu& gpu = gpus[handle - 1]

extern "C" {
int nvmlInit() { return init(); }
int nvmlInit_v2() { return init(); }
int nvmlInitWithFlags(unsigned) { return init(); }
int nvmlShutdown() { return OK; }
const char* nvmlErrorString(int) { return "fakegpu: NVML error"; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) { return text(out, size, "580.00"); }
int nvmlSystemGetCudaDriverVersion_v2(int* out) { return *out = 13000, OK; }
int nvmlDeviceGetCount_v2(unsigned* out) { return *out = read_gpus().size(), OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* out) { return sscanf(id, "%*x:%lx", out), OK; }
int nvmlDeviceGetName(Handle, char* out, unsigned size) { return text(out, size, "Fake GPU"); }
int nvmlDeviceGetMigMode(Handle, unsigned*, unsigned*) { return NOT_SUPPORTED; }
int nvmlDeviceGetTemperature(Handle, unsigned, unsigned* out) { return *out = 40, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* out) {
  Handle handle = *out = index + 1;
  FIND_GPU;
  return gpu.utilization == -NO_PERMISSION ? int(NO_PERMISSION) : OK;
}
int nvmlDeviceGetUUID(Handle handle, char* out, unsigned size) {
  FIND_GPU;
  return text(out, size, gpu.uuid);
}
int nvmlDeviceGetUtilizationRates(Handle handle, unsigned out[2]) {
  FIND_GPU;
  return out[1] = 0, reading(gpu.utilization, out);
}
int nvmlDeviceGetPowerUsage(Handle handle, unsigned* out) {
  FIND_GPU;
  return reading(gpu.watts, out, 1000);
}
int nvmlDeviceGetNumaNodeId(Handle handle, unsigned* out) {
  FIND_GPU;
  return reading(gpu.numa_node, out);
}
int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2* out) {
  FIND_GPU;
  *out = {out->version, gpu.total + reserved(gpu), reserved(gpu), uint64_t(gpu.total - gpu.used), uint64_t(gpu.used)};
  return OK;
}
int nvmlDeviceGetMemoryInfo(Handle handle, Memory* out) {
  FIND_GPU;
  *out = {gpu.total + reserved(gpu), uint64_t(gpu.total - gpu.used), gpu.used + reserved(gpu)};
  return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, Process* out) {
  FIND_GPU;
  if (std::exchange(*count, gpu.pids.size()) < gpu.pids.size()) return INSUFFICIENT_SIZE;
  for (unsigned pid : gpu.pids) *out++ = {pid, gpu.used / gpu.pids.size(), -1u, -1u};
  return OK;
}

// torch insists that these exist. It calls the first for its out-of-memory message, and gets no details.
int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count, void*) { return *count = 0, OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return INVALID_ARGUMENT; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return INVALID_ARGUMENT; }
int nvmlDeviceGetGpuFabricInfoV() { return INVALID_ARGUMENT; }
}
