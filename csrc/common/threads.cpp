#include "common/threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <new>
#include <thread>

namespace fastdetr {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kBetweenSignalChecks{100};
constexpr std::align_val_t kAlignment{64};

struct Stopped : std::exception {};

}  // namespace

// What the threads of one run_tasks call share.
class Job {
 public:
  Job(int64_t count, const Threads& threads) : count_(count), threads_(threads) {}

  // Each thread runs this once. No exception may leave an OpenMP region.
  void join(const std::function<void(int64_t, Worker&)>& task) {
    try {
      ++busy_;
      Worker worker(*this);
      for (int64_t index = next_++; index < count_ && !stopped_; index = next_++) task(index, worker);
      --busy_;
      if (std::this_thread::get_id() == caller_) wait_for_others();
    } catch (const std::exception&) {
      if (!stopped_.exchange(true)) error_ = std::current_exception();
    }
  }

  void check_interrupt() {
    if (stopped_) throw Stopped();
    if (std::this_thread::get_id() != caller_ || Clock::now() - last_check_ < kBetweenSignalChecks) return;
    threads_.check_signals();
    last_check_ = Clock::now();
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // Only the caller can see a signal, so it must not wait in OpenMP's barrier.
  void wait_for_others() {
    const Clock::time_point start = Clock::now();
    while (busy_ > 0) {
      check_interrupt();
      if (Clock::now() - start < kBetweenSignalChecks) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

  const int64_t count_;
  const Threads threads_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point last_check_ = Clock::now();
  std::atomic<int64_t> next_{0};
  std::atomic<int> busy_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr error_;
};

Worker::~Worker() { operator delete(memory_, kAlignment); }

char* Worker::scratch(size_t bytes) {
  if (bytes <= bytes_) return memory_;
  operator delete(memory_, kAlignment);
  memory_ = nullptr;
  bytes_ = 0;
  memory_ = static_cast<char*>(operator new(bytes, kAlignment));
  bytes_ = bytes;
  return memory_;
}

void Worker::check_interrupt() {
  unchecked_work_ = 0;
  job_.check_interrupt();
}

void run_tasks(int64_t count, const Threads& threads, const std::function<void(int64_t, Worker&)>& task) {
  Job job(count, threads);
  // All of torch's threads or one: OpenMP rebuilds the shared pool whenever the count changes.
#pragma omp parallel num_threads(threads.count) if (count > 1)
  job.join(task);
  job.rethrow();
}

}  // namespace fastdetr
