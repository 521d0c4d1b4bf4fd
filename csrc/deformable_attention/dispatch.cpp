// Spreads deformable attention over threads.
#include <algorithm>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "deformable_attention/problem.h"

namespace fastdetr::deformable {
namespace {

constexpr int64_t kQueriesWorthATask = 256;

// malloc takes a result this large from the kernel each time, and its 4 KiB page faults can cost more than the op.
void ask_for_huge_pages([[maybe_unused]] float* result, [[maybe_unused]] int64_t count) {
#ifdef __linux__
  constexpr uintptr_t kAlwaysFresh = 32 << 20, kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result);
  const uintptr_t end = start + count * sizeof(float);
  const uintptr_t aligned = divide_up(start, kHugePage) * kHugePage;
  if (end - start >= kAlwaysFresh) madvise(reinterpret_cast<void*>(aligned), end - aligned, MADV_HUGEPAGE);
#endif
}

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
  ask_for_huge_pages(output, all_heads * problem.queries * problem.channels);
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
  const int64_t all_heads = problem.batch * problem.heads;
  ask_for_huge_pages(gradients.value, all_heads * problem.pixels * problem.channels);
  ask_for_huge_pages(gradients.locations, all_heads * problem.queries * problem.points * 2);
  run_apart(all_heads, threads, [&](int64_t head, Worker& worker) {
    run(problem, gradients, {head / problem.heads, head % problem.heads, 0, problem.queries}, worker);
  });
}

}  // namespace fastdetr::deformable
