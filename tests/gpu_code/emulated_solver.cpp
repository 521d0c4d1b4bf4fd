// The real assignment kernel under the emulator. Reads five int64 (problems, queries, capacity,
// is_double, auction), the counts and target-major costs; writes query_of_target and status.
#include "cuda_emulator.h"
// The shim must come first.
#include <vector>

#include "assignment/cuda_kernel.cuh"

using namespace fastdetr;

static Batch batch;
static Launch launch;
static Mailboxes mailboxes;
static char *shared_state, *workspace;

template <class Item>
std::vector<Item> read(size_t count) {
  std::vector<Item> items(count);
  if (fread(items.data(), sizeof(Item), count, stdin) != count) exit(2);
  return items;
}

int main() {
  const auto header = read<int64_t>(5);
  const int64_t problems = header[0], queries = header[1], capacity = header[2];
  const auto counts = read<int64_t>(problems);
  const auto cost = read<char>(problems * queries * capacity * (header[3] ? 8 : 4));
  std::vector<int64_t> query_of_target(problems * capacity, 12345);
  std::vector<int32_t> status(problems, 12345);
  batch = {cost.data(), counts.data(), query_of_target.data(), status.data(), problems,
           {problems, 1, 1}, {queries * capacity, 0, 0}, {1, 0, 0}, 1, queries,
           static_cast<int>(queries), static_cast<int>(capacity), header[3] != 0, header[4] != 0};
  launch = plan_launch(batch);
  // Exact sizes, so that AddressSanitizer sees an overrun; filled, since a GPU's memory is not zero.
  std::vector<char> global(launch.workspace_bytes_per_problem * problems, 0x7b);
  workspace = global.data();
  for (int block = 0; block < problems; ++block) {
    std::vector<char> shared(launch.shared_bytes, 0x7b);
    shared_state = shared.data();
    emulator::launch(block, launch.threads, [] {
      (batch.is_double ? solve_block<double> : solve_block<float>)(batch, launch, mailboxes, shared_state, workspace);
    });
  }
  fwrite(query_of_target.data(), sizeof(int64_t), query_of_target.size(), stdout);
  fwrite(status.data(), sizeof(int32_t), status.size(), stdout);
}
