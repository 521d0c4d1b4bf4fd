#pragma once

#include "batch.h"

namespace fastdetr {

// One thread's memory, which grows to the largest problem that thread meets.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();
  char* reserve(size_t bytes);  // 64-byte aligned; null if memory is short

 private:
  char* memory_ = nullptr;
  size_t bytes_ = 0;
};

// Solves one problem of the batch; false if memory is short. cpu_worker.cpp is built once for each.
using Worker = bool(const Batch& batch, int64_t index, Scratch& scratch);
Worker solve_portable, solve_avx2, solve_avx512;

}  // namespace fastdetr
