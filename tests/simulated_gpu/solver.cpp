// The CUDA solver's own source under the emulator, as a library.
#include "cuda_emulator.h"
// The emulator must come first.
#include <vector>

#include "assignment/cuda_kernel.cuh"

using namespace fastdetr;

static Batch batch;
static Launch launch;
static Mailboxes mailboxes;
static char *shared_state, *workspace;

extern "C" int64_t count_costs(const Batch* given) { return given->problems * given->queries * given->capacity; }

extern "C" void emulate(const Batch* given, char* given_workspace) {
  batch = *given;
  workspace = given_workspace;
  launch = plan_launch(batch);
  for (int block = 0; block < batch.problems; ++block) {
    std::vector<char> shared(launch.shared_bytes, 0x7b);  // a GPU's memory is not zero
    shared_state = shared.data();
    emulator::launch(block, launch.threads, [] {
      (batch.is_double ? solve_block<double> : solve_block<float>)(batch, launch, mailboxes, shared_state, workspace);
    });
  }
}

extern "C" int64_t workspace_bytes(const Batch* given) {
  return plan_launch(*given).workspace_bytes_per_problem * given->problems;
}
