// Picks the instruction set at run time and spreads a batch over threads.
#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu_worker.h"
#include "solvers.h"

namespace fastdetr {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr int64_t kCostsWorthAThread = 8192;

struct InstructionSet {
  const char* name;
  Worker* worker;
};

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef FASTDETR_X86
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", solve_avx512});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", solve_avx2});
#endif
    found.push_back({"portable", solve_portable});
    return found;
  }();
  return sets;
}

Worker* worker_for(const std::string& name) {
  for (const InstructionSet& set : supported()) {
    if (name == set.name) return set.worker;
  }
  throw std::invalid_argument("this CPU cannot run the " + name + " solver");
}

}  // namespace

Scratch::~Scratch() { operator delete(memory_, kAlignment); }

char* Scratch::reserve(size_t bytes) {
  if (bytes > bytes_) {
    operator delete(memory_, kAlignment);
    memory_ = static_cast<char*>(operator new(bytes, kAlignment, std::nothrow));
    bytes_ = memory_ ? bytes : 0;
  }
  return memory_;
}

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

void solve_on_cpu(const Batch& batch, int threads, const std::string& instruction_set) {
  Worker* const worker = worker_for(instruction_set);
  const int64_t costs = batch.problems * batch.queries * batch.capacity;
  const int64_t useful_threads = std::min({int64_t{threads}, batch.problems, costs / kCostsWorthAThread});
  // Neighbouring problems share cache lines of the output, so a thread takes several at a time.
  const int64_t chunk = std::clamp<int64_t>(batch.problems / (32 * int64_t{threads}), 1, 16);
  bool enough_memory = true;
  // Always torch's own thread count: OpenMP rebuilds the shared pool whenever the count changes.
#pragma omp parallel num_threads(threads) if (useful_threads > 1) reduction(&& : enough_memory)
  {
    Scratch scratch;
#pragma omp for schedule(dynamic, chunk) nowait
    for (int64_t index = 0; index < batch.problems; ++index) {
      enough_memory = enough_memory && worker(batch, index, scratch);
    }
  }
  if (!enough_memory) throw std::bad_alloc();
}

}  // namespace fastdetr
