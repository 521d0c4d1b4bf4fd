// Spreads a batch of assignment problems over threads.
#include <algorithm>

#include "assignment/cpu_worker.h"
#include "assignment/solvers.h"

namespace fastdetr {

constexpr int64_t kCostsWorthThreads = 16384;

void solve_on_cpu(const Batch& batch, const Threads& threads, const std::string& instruction_set) {
  if (batch.problems == 0) return;
  const auto solve = pick_build(instruction_set, [](auto set) { return &solve_problem<set()>; });
  const int64_t costs_per_problem = int64_t{batch.queries} * batch.capacity;
  // Neighbouring problems share cache lines of the output, so a task takes several.
  int64_t per_task = std::clamp<int64_t>(batch.problems / (32 * int64_t{threads.count}), 1, 16);
  if (batch.problems * costs_per_problem < kCostsWorthThreads) per_task = batch.problems;
  run_tasks(divide_up(batch.problems, per_task), threads, [&](int64_t task, Worker& worker) {
    const int64_t end = std::min(batch.problems, (task + 1) * per_task);
    for (int64_t index = task * per_task; index < end; ++index) {
      solve(batch, index, worker);
      worker.allow_interrupt(costs_per_problem);
    }
  });
}

}  // namespace fastdetr
