// Launches the assignment kernel on the caller's device and stream.
#include <cuda_runtime.h>

#include <stdexcept>

#include "assignment/cuda_kernel.cuh"
#include "assignment/solvers.h"

namespace fastdetr {
namespace {

template <class Cost>
__global__ void __launch_bounds__(kMaxGroups* kWarp, 1)
    linear_assignment_kernel(const Batch batch, const Launch launch, char* workspace) {
  __shared__ Mailboxes mailboxes;
  extern __shared__ double shared_state[];
  solve_block<Cost>(batch, launch, mailboxes, reinterpret_cast<char*>(shared_state), workspace);
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  throw std::runtime_error(cudaGetErrorString(error));
}

// Makes a device current for a scope. The context is shared with torch, so it must be put back.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace

size_t cuda_workspace_bytes(const Batch& batch) {
  return plan_launch(batch).workspace_bytes_per_problem * batch.problems;
}

void solve_on_cuda(const Batch& batch, void* workspace, int device, void* stream) {
  if (batch.problems == 0) return;
  const DeviceScope scope(device);
  const Launch launch = plan_launch(batch);
  const auto kernel = batch.is_double ? linear_assignment_kernel<double> : linear_assignment_kernel<float>;
  kernel<<<static_cast<unsigned>(batch.problems), launch.threads, launch.shared_bytes,
           static_cast<cudaStream_t>(stream)>>>(batch, launch, static_cast<char*>(workspace));
  check(cudaGetLastError());
}

void check_cuda_kernel_loads(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, linear_assignment_kernel<float>));
}

}  // namespace fastdetr
