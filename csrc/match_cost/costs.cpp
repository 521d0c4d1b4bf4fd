// Spreads the layers and images over threads.
#include "match_cost/costs.h"

namespace fastdetr::match_cost {

void fill(const Costs& costs, const Threads& threads, const std::string& instruction_set) {
  const auto run = pick_build(instruction_set, [](auto set) { return &fill_problem<set()>; });
  run_tasks(costs.layers * costs.images, threads, [&](int64_t problem, Worker&) { run(costs, problem); });
}

}  // namespace fastdetr::match_cost
