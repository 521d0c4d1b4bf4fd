// Spreads deformable attention over threads.
#include <algorithm>

#include "deformable_attention/problem.h"

namespace fastdetr::deformable {
namespace {

constexpr int64_t kQueriesWorthATask = 256;

// Neighbouring heads write to the same cache lines, so tasks that run at the same time are taken far apart.
void run_apart(int64_t count, const Threads& threads, const std::function<void(int64_t, Worker&)>& task) {
  const int64_t per_thread = divide_up(count, threads.count);
  run_tasks(per_thread * threads.count, threads, [&](int64_t turn, Worker& worker) {
    const int64_t index = turn % threads.count * per_thread + turn / threads.count;
    if (index < count) task(index, worker);
  });
}

}  // namespace

void forward(const Problem& problem, float* output, const Threads& threads, const std::string& instruction_set) {
  const auto run = pick_build(instruction_set, [](auto set) { return &forward_task<set()>; });
  const int64_t all_heads = problem.batch * problem.heads;
  if (all_heads == 0) return;
  // With more threads than heads, several share a head's queries.
  const int64_t splits = std::min(divide_up(threads.count, all_heads), divide_up(problem.queries, kQueriesWorthATask));
  run_apart(all_heads * splits, threads, [&](int64_t index, Worker& worker) {
    const int64_t head = index / splits;
    const int64_t split = index % splits;
    const int64_t first_query = split * problem.queries / splits;
    const int64_t end_query = (split + 1) * problem.queries / splits;
    run(problem, output, {head / problem.heads, head % problem.heads, first_query, end_query}, worker);
  });
}

void backward(const Problem& problem, const Gradients& gradients, const Threads& threads,
              const std::string& instruction_set) {
  const auto run = pick_build(instruction_set, [](auto set) { return &backward_task<set()>; });
  run_apart(problem.batch * problem.heads, threads, [&](int64_t head, Worker& worker) {
    run(problem, gradients, {head / problem.heads, head % problem.heads, 0, problem.queries}, worker);
  });
}

}  // namespace fastdetr::deformable
