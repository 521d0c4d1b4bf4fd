// The assignment kernel, one block per problem, and the shape of its launch.
#pragma once

#include "assignment/cuda_team.cuh"
#include "assignment/solve.h"

namespace fastdetr {
namespace {

// Every card grants this much without opting in, and it leaves L1 room for the costs.
constexpr size_t kMaxSharedStateBytes = 47 * 1024;

struct Launch {
  int threads;
  size_t shared_bytes;
  size_t workspace_bytes_per_problem;  // for the problems whose state outgrows shared memory
};

inline Launch plan_launch(const Batch& batch) {
  const int rows = batch.queries < batch.capacity ? batch.queries : batch.capacity;
  const int cols = batch.queries < batch.capacity ? batch.capacity : batch.queries;
  const size_t bytes = batch.is_double ? state_bytes<double>(rows, cols) : state_bytes<float>(rows, cols);
  const bool fits = bytes <= kMaxSharedStateBytes;
  // A power of two of warps, each of which scans its own rows.
  const int warps = rows > 128 ? kMaxGroups : rows > 2 ? 4 : 1;
  return {warps * kWarp, fits ? bytes : kMaxSharedStateBytes, fits ? 0 : bytes};
}

template <class Cost>
__device__ __forceinline__ void solve_block(const Batch& batch, const Launch& launch, Mailboxes& mailboxes,
                                            char* shared_state, char* workspace) {
  const int64_t index = blockIdx.x;
  const Problem<Cost> problem(batch, index);
  const bool fits = state_bytes<Cost>(problem.rows, problem.cols) <= launch.shared_bytes;
  CudaTeam<Cost> team(mailboxes);
  // Two inlined copies, so that each knows its address space. One pointer to either makes every access generic.
  if (fits) {
    solve(team, batch, index, problem, shared_state);
  } else {
    solve(team, batch, index, problem, workspace + index * launch.workspace_bytes_per_problem);
  }
}

}  // namespace
}  // namespace fastdetr
