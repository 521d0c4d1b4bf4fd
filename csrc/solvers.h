#pragma once

#include <string>
#include <vector>

#include "batch.h"

namespace fastdetr {

// What this CPU can run, fastest first.
std::vector<std::string> cpu_instruction_sets();
void solve_on_cpu(const Batch& batch, int threads, const std::string& instruction_set);

size_t cuda_workspace_bytes(const Batch& batch);
// Both throw std::runtime_error with CUDA's own message. Neither waits for the device.
void solve_on_cuda(const Batch& batch, void* workspace, int device, void* stream);
void check_cuda_kernel_loads(int device);

}  // namespace fastdetr
