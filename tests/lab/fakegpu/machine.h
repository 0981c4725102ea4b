// The pretend machine: this host's GPUs, and the processes that use them. It needs none of CUDA's headers.
//
// A host's GPUs are the lines of the file $FAKEGPU_DIR/<host name>, in NVML's order:
//
//   UUID UTILIZATION_PERCENT USED_MIB TOTAL_MIB WATTS NUMA_NODE [PID...]
//
// What real processes do on a GPU is added to its line. The file is read again for every reading, so replace it
// atomically to script one. A negative utilization, power or NUMA node stands for that NVML error.
#pragma once
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

namespace fakegpu {
constexpr int64_t MIB = 1 << 20;
enum NvmlError { NOT_SUPPORTED = 3, NO_PERMISSION = 4 };

struct Gpu {
  int index;  // NVML's
  std::string uuid;
  int utilization, watts, numa_node;
  int64_t used, total;
  std::vector<unsigned> pids;
};

struct Context {  // one process on one GPU, in memory that the host's processes share
  std::atomic<int> pid, gpu, running;
  std::atomic<int64_t> bytes, last_ran;
};

inline long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
std::string folder(), host();
int64_t now();

std::vector<Gpu> read_gpus();  // none if this host has no file
Context* open_context(int gpu);
}  // namespace fakegpu
