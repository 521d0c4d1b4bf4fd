// fastdetr._native. It takes addresses rather than tensors, so it survives torch upgrades.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "assignment/solvers.h"
#include "common/instruction_sets.h"
#include "convolution/winograd.h"
#include "deformable_attention/problem.h"
#include "match_cost/costs.h"
#include "sigmoid_loss/negatives.h"

namespace py = pybind11;
using namespace fastdetr;
using namespace py::literals;

namespace {

// Runs Python's signal handlers, and passes on what they raise: KeyboardInterrupt, after Ctrl-C.
void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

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

void solve_batch_on_cpu(const Batch& batch, int threads, const std::string& instruction_set) {
  solve_on_cpu(batch, {threads, check_signals}, instruction_set);
}

float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

void mix_winograd_filters(uintptr_t weight, uintptr_t filters, int64_t channels, int64_t features, int threads) {
  winograd::mix_filters(floats(weight), floats(filters), channels, features, threads);
}

// Addresses and sizes in the order of winograd::Convolution.
void winograd_convolve(std::array<uintptr_t, 4> at, std::array<int64_t, 5> n, int threads, const std::string& set) {
  winograd::convolve({floats(at[0]), floats(at[1]), floats(at[2]), floats(at[3]), n[0], n[1], n[2], n[3], n[4]},
                     {threads, check_signals}, set);
}

// Addresses and sizes in the order of match_cost::Costs.
void fill_match_cost(std::array<uintptr_t, 6> at, std::array<int64_t, 5> n, bool focal, float cost_class, float cost_l1,
                     float cost_giou, float alpha, float gamma, float iou_eps, int threads, const std::string& set) {
  const auto integers = [](uintptr_t address) { return reinterpret_cast<const int64_t*>(address); };
  match_cost::fill({floats(at[0]), floats(at[1]), integers(at[2]), floats(at[3]), integers(at[4]), floats(at[5]), n[0],
                    n[1], n[2], n[3], n[4], focal, cost_class, cost_l1, cost_giou, alpha, gamma, iou_eps},
                   {threads, check_signals}, set);
}

void score_negatives(uintptr_t logits, uintptr_t sums, uintptr_t slopes, int64_t rows, int64_t classes, float weight,
                     float gamma, bool focus_is_constant, int threads, const std::string& instruction_set) {
  sigmoid_loss::score({floats(logits), floats(sums), floats(slopes), rows, classes, weight, gamma, focus_is_constant},
                      {threads, check_signals}, instruction_set);
}

// A deformable::Problem with the levels that it points to.
class DeformableAttention {
 public:
  DeformableAttention(uintptr_t value, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                      uintptr_t locations, uintptr_t weights, uintptr_t references, int reference_size,
                      uintptr_t point_scales, int64_t queries, const std::vector<std::array<int, 3>>& levels,
                      bool discrete) {
    for (const auto& [height, width, points] : levels) {
      levels_.push_back({height, width, points});
      problem_.points += points;
    }
    problem_.value = floats(value);
    problem_.locations = floats(locations);
    problem_.weights = floats(weights);
    problem_.references = floats(references);
    problem_.point_scales = floats(point_scales);
    problem_.levels = levels_.data();
    std::tie(problem_.batch, problem_.pixels, problem_.heads, problem_.channels) = std::tuple_cat(shape);
    std::tie(problem_.image_stride, problem_.pixel_stride, problem_.head_stride, problem_.channel_stride) =
        std::tuple_cat(strides);
    problem_.queries = queries;
    problem_.num_levels = static_cast<int>(levels.size());
    problem_.reference_size = reference_size;
    problem_.discrete = discrete;
  }
  DeformableAttention(const DeformableAttention&) = delete;

  void forward(uintptr_t output, int threads, const std::string& instruction_set) const {
    deformable::forward(problem_, floats(output), {threads, check_signals}, instruction_set);
  }

  void backward(uintptr_t output, uintptr_t value, uintptr_t locations, uintptr_t weights, uintptr_t references,
                int threads, const std::string& instruction_set) const {
    const deformable::Gradients gradients{floats(output), floats(value), floats(locations), floats(weights),
                                          floats(references)};
    deformable::backward(problem_, gradients, {threads, check_signals}, instruction_set);
  }

 private:
  std::vector<deformable::Level> levels_;
  deformable::Problem problem_{};
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Batch>(module, "Batch").def(py::init(&describe));
  module.def("cpu_instruction_sets", &cpu_instruction_sets);
  module.def("solve_on_cpu", &solve_batch_on_cpu, py::call_guard<py::gil_scoped_release>());
  module.def("mix_winograd_filters", &mix_winograd_filters, py::call_guard<py::gil_scoped_release>());
  module.def("winograd_convolve", &winograd_convolve, py::call_guard<py::gil_scoped_release>());
  module.def("match_cost", &fill_match_cost, "addresses"_a, "sizes"_a, "focal"_a, "cost_class"_a, "cost_l1"_a,
             "cost_giou"_a, "alpha"_a, "gamma"_a, "iou_eps"_a, "threads"_a, "instruction_set"_a,
             py::call_guard<py::gil_scoped_release>());
  module.def("score_negatives", &score_negatives, "logits"_a, "sums"_a, "slopes"_a, "rows"_a, "classes"_a, "weight"_a,
             "gamma"_a, "focus_is_constant"_a, "threads"_a, "instruction_set"_a,
             py::call_guard<py::gil_scoped_release>());
  py::class_<DeformableAttention>(module, "DeformableAttention")
      .def(py::init<uintptr_t, std::array<int64_t, 4>, std::array<int64_t, 4>, uintptr_t, uintptr_t, uintptr_t, int,
                    uintptr_t, int64_t, const std::vector<std::array<int, 3>>&, bool>(),
           "value"_a, "shape"_a, "strides"_a, "locations"_a, "weights"_a, "references"_a, "reference_size"_a,
           "point_scales"_a, "queries"_a, "levels"_a, "discrete"_a)
      .def("forward", &DeformableAttention::forward, "output"_a, "threads"_a, "instruction_set"_a,
           py::call_guard<py::gil_scoped_release>())
      .def("backward", &DeformableAttention::backward, "grad_output"_a, "grad_value"_a, "grad_locations"_a,
           "grad_weights"_a, "grad_references"_a, "threads"_a, "instruction_set"_a,
           py::call_guard<py::gil_scoped_release>());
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
