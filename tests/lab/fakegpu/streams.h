// What the stand-in CUDA runtime offers to the stand-ins for NCCL and for torch's kernels.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

#include "machine.h"

namespace fakegpu {
using Task = std::function<void()>;

// A `gpu` is NVML's index; a `device` is CUDA's, after CUDA_VISIBLE_DEVICES.
cudaError_t launch(cudaStream_t, Task kernel);       // queues it; if it throws, the context is broken
bool run_if_idle(cudaStream_t, const Task& kernel);  // runs it on this thread, if nothing is queued
void load(const std::string& kernel);                // the first time, drains while it holds the context's lock
void drain(int device);                              // waits for all of its streams
}  // namespace fakegpu
