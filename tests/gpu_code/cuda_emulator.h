// Runs CUDA device code on the CPU, one fiber per thread. Only barriers order memory between
// fibers, so ThreadSanitizer reports any access that a missing barrier leaves unordered.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN(call) call
#else
#define TSAN(call)
#endif

#define __device__
#define __forceinline__ inline
// The emulator's own state is shared freely.
#define UNCHECKED __attribute__((no_sanitize("thread"), noinline))

namespace emulator {

constexpr int kMaxThreads = 256, kStackBytes = 1 << 17;
enum Wait { kRunning, kExited, kBlockBarrier, kWarpBarrier, kMinimum, kShuffle };

struct Fiber {
  ucontext_t context;
  void* sanitizer;
  Wait wait;
  unsigned value, source, barriers_passed[2];
  char stack[kStackBytes];
};

static Fiber fibers[kMaxThreads], scheduler;
static int current, threads, block;
static void (*kernel)();
// Alternate barriers use different objects, so that an early arrival at the next one orders nothing.
static char launch_order, exit_order, block_order[2], warp_order[kMaxThreads / 32][2];

UNCHECKED static void switch_to(Fiber& from, Fiber& to) {
  TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

UNCHECKED static unsigned wait_for(Wait what, unsigned value = 0, unsigned source = 0) {
  Fiber& self = fibers[current];
  const bool is_barrier = what == kBlockBarrier || what == kWarpBarrier;
  const int turn = is_barrier ? self.barriers_passed[what == kBlockBarrier]++ % 2 : 0;
  [[maybe_unused]] char* order = what == kBlockBarrier ? &block_order[turn] : &warp_order[current / 32][turn];
  self.wait = what, self.value = value, self.source = source;
  TSAN(if (is_barrier) __tsan_release(order));
  switch_to(self, scheduler);
  TSAN(if (is_barrier) __tsan_acquire(order));
  return self.value;
}

UNCHECKED static void run_thread() {
  TSAN(__tsan_acquire(&launch_order));
  kernel();
  TSAN(__tsan_release(&exit_order));
  wait_for(kExited);
}

UNCHECKED static bool all_wait(int first, int count, Wait what) {
  for (int thread = first; thread < first + count; ++thread) {
    if (fibers[thread].wait != what) return false;
  }
  return true;
}

// Wakes each warp, or the block, whose threads have all reached the same kind of call.
UNCHECKED static bool wake() {
  const bool block_barrier = all_wait(0, threads, kBlockBarrier);
  bool woke = false;
  for (int first = 0; first < threads; first += 32) {
    Fiber* warp = fibers + first;
    const Wait what = warp->wait;
    if (!block_barrier && (what <= kBlockBarrier || !all_wait(first, 32, what))) continue;
    unsigned values[32], lowest = ~0u;
    for (int lane = 0; lane < 32; ++lane) {
      values[lane] = warp[lane].value;
      if (values[lane] < lowest) lowest = values[lane];
    }
    for (int lane = 0; lane < 32; ++lane) {
      warp[lane].value = what == kMinimum ? lowest : values[warp[lane].source];
      warp[lane].wait = kRunning;
    }
    woke = true;
  }
  return woke;
}

UNCHECKED static void launch(int block_index, int block_threads, void (*body)()) {
  block = block_index, threads = block_threads, kernel = body;
  TSAN(scheduler.sanitizer = __tsan_get_current_fiber());
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    makecontext(&fiber.context, run_thread, 0);
    fiber.context.uc_stack = {};  // or AddressSanitizer clears the whole stack's shadow at each switch
    fiber.wait = kRunning, fiber.barriers_passed[0] = fiber.barriers_passed[1] = 0;
    TSAN(fiber.sanitizer = __tsan_create_fiber(0));
  }
  TSAN(__tsan_release(&launch_order));
  do {
    for (int step = 0; step < threads; ++step) {
      current = block % 2 ? threads - 1 - step : step;  // results must not depend on the order
      if (fibers[current].wait == kRunning) switch_to(scheduler, fibers[current]);
    }
  } while (wake());
  if (!all_wait(0, threads, kExited)) {
    fputs("divergent barrier\n", stderr);
    _Exit(1);
  }
  TSAN(__tsan_acquire(&exit_order));
  TSAN(for (int thread = 0; thread < threads; ++thread) __tsan_destroy_fiber(fibers[thread].sanitizer));
}

struct Index {
  int x;
};
UNCHECKED static Index index_of(const int& value) { return {value}; }

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

#define threadIdx emulator::index_of(emulator::current)
#define blockIdx emulator::index_of(emulator::block)
#define blockDim emulator::index_of(emulator::threads)
inline void __syncthreads() { emulator::wait_for(emulator::kBlockBarrier); }
inline void __syncwarp() { emulator::wait_for(emulator::kWarpBarrier); }
inline unsigned __reduce_min_sync(unsigned, unsigned value) { return emulator::wait_for(emulator::kMinimum, value); }
inline int __shfl_sync(unsigned, int value, int lane) { return emulator::wait_for(emulator::kShuffle, value, lane); }
inline long long __double_as_longlong(double value) { return emulator::same_bits<long long>(value); }
inline double __longlong_as_double(long long bits) { return emulator::same_bits<double>(bits); }
