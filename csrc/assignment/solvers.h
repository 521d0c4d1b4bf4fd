#pragma once

#include <string>

#include "assignment/batch.h"
#include "common/threads.h"

namespace fastdetr {

void solve_on_cpu(const Batch& batch, const Threads& threads, const std::string& instruction_set);

size_t cuda_workspace_bytes(const Batch& batch);
// Both throw std::runtime_error with CUDA's own message. Neither waits for the device.
void solve_on_cuda(const Batch& batch, void* workspace, int device, void* stream);
void check_cuda_kernel_loads(int device);

}  // namespace fastdetr
