// fastdetr._solver. It takes addresses rather than tensors, so it survives torch upgrades.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "solvers.h"

namespace py = pybind11;
using namespace fastdetr;

namespace {

// Shapes and strides as torch reports them: [*batch, queries, capacity] and [*batch].
Batch describe(uintptr_t cost, const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
               bool is_double, uintptr_t num_targets, const std::vector<int64_t>& count_strides,
               uintptr_t query_of_target, uintptr_t status, bool auction) {
  const int dims = static_cast<int>(shape.size()) - 2;
  if (dims < 0 || dims > kBatchDims) throw std::invalid_argument("cost needs 2 to 5 dimensions");
  Batch batch{};
  batch.cost = reinterpret_cast<const void*>(cost);
  batch.num_targets = reinterpret_cast<const int64_t*>(num_targets);
  batch.query_of_target = reinterpret_cast<int64_t*>(query_of_target);
  batch.status = reinterpret_cast<int32_t*>(status);
  batch.problems = 1;
  for (int dim = 0; dim < kBatchDims; ++dim) {
    batch.shape[dim] = dim < dims ? shape[dim] : 1;
    batch.cost_strides[dim] = dim < dims ? strides.at(dim) : 0;
    batch.count_strides[dim] = dim < dims && num_targets ? count_strides.at(dim) : 0;
    batch.problems *= batch.shape[dim];
  }
  batch.queries = static_cast<int>(shape[dims]);
  batch.capacity = static_cast<int>(shape[dims + 1]);
  batch.query_stride = strides.at(dims);
  batch.target_stride = strides.at(dims + 1);
  batch.is_double = is_double;
  batch.auction = auction;
  return batch;
}

}  // namespace

PYBIND11_MODULE(_solver, module) {
  py::class_<Batch>(module, "Batch").def(py::init(&describe));
  module.def("cpu_instruction_sets", &cpu_instruction_sets);
  module.def("solve_on_cpu", &solve_on_cpu, py::call_guard<py::gil_scoped_release>());
#ifdef FASTDETR_CUDA
  module.attr("has_cuda") = true;
  module.def("cuda_workspace_bytes", &cuda_workspace_bytes);
  module.def("check_cuda_kernel_loads", &check_cuda_kernel_loads);
  module.def("solve_on_cuda", [](const Batch& batch, uintptr_t workspace, int device, uintptr_t stream) {
    solve_on_cuda(batch, reinterpret_cast<void*>(workspace), device, reinterpret_cast<void*>(stream));
  });
#else
  module.attr("has_cuda") = false;
#endif
}
