// Spreads tasks over torch's threads. Each thread has scratch memory, and Ctrl-C stops them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "common/inline.h"

namespace fastdetr {

struct Threads {
  int count;
  // Throws if the user wants to stop. Only the calling thread runs it, about ten times a second.
  void (*check_signals)();
};

class Job;

// What a task may ask of the thread that runs it.
class Worker {
 public:
  explicit Worker(Job& job) : job_(job) {}
  Worker(const Worker&) = delete;
  ~Worker();

  // 64-byte aligned, uninitialised, and valid until the next call. Throws std::bad_alloc.
  char* scratch(size_t bytes);

  // Throws if the job has been stopped. `work` is at most how many numbers were visited since the last call.
  FASTDETR_INLINE void allow_interrupt(int64_t work) {
    unchecked_work_ += work;
    if (unchecked_work_ >= kWorkBetweenChecks) check_interrupt();
  }

 private:
  static constexpr int64_t kWorkBetweenChecks = 1 << 22;
  void check_interrupt();

  Job& job_;
  char* memory_ = nullptr;
  size_t bytes_ = 0;
  int64_t unchecked_work_ = 0;
};

// Runs `task(index, worker)` for each index below `count`, in any order. The first exception stops the rest, and is
// thrown here.
void run_tasks(int64_t count, const Threads& threads, const std::function<void(int64_t, Worker&)>& task);

FASTDETR_INLINE int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

}  // namespace fastdetr
