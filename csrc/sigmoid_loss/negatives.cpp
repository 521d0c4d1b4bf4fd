// Spreads the rows over threads.
#include "sigmoid_loss/negatives.h"

#include <algorithm>

namespace fastdetr::sigmoid_loss {

void score(const Negatives& negatives, const Threads& threads, const std::string& instruction_set) {
  constexpr int64_t kLogitsPerTask = 1 << 14;
  const auto run = pick_build(instruction_set, [](auto set) { return &score_rows<set()>; });
  const int64_t rows_per_task = divide_up(kLogitsPerTask, std::max<int64_t>(negatives.classes, 1));
  run_tasks(divide_up(negatives.rows, rows_per_task), threads, [&](int64_t task, Worker& worker) {
    run(negatives, task * rows_per_task, std::min((task + 1) * rows_per_task, negatives.rows), worker);
  });
}

}  // namespace fastdetr::sigmoid_loss
