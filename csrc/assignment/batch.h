// What the bindings hand to a solver: raw pointers, sizes and strides, and nothing of torch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastdetr {

enum Status : int32_t { kSolved = 0, kInvalidCost = 1, kInfeasible = 2, kInvalidCount = 3 };

// Layers x images x query groups: enough to address any matcher's problems without a copy.
constexpr int kBatchDims = 3;

struct Batch {
  const void* cost;            // [*shape, queries, capacity], float or double
  const int64_t* num_targets;  // [*shape], or null when every column counts
  int64_t* query_of_target;    // [*shape, capacity], contiguous
  int32_t* status;             // [*shape], contiguous
  int64_t problems;
  int64_t shape[kBatchDims], cost_strides[kBatchDims], count_strides[kBatchDims];
  int64_t query_stride, target_stride;
  int queries, capacity;
  bool is_double, auction;
};

}  // namespace fastdetr
