// A team of one CUDA block, which shrinks to one warp for a small problem.
#pragma once

#include "assignment/problem.h"

namespace fastdetr {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kRowsForOneWarp = 2 * kWarp;

__device__ __forceinline__ unsigned warp_min(unsigned value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  for (int step = kWarp / 2; step > 0; step /= 2) value = min(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
#else
  return __reduce_min_sync(kWholeWarp, value);
#endif
}

// Three 32-bit hardware reductions on the ordered bits of the value and the index, in place of
// fifteen shuffles. Ties go to the lowest index. The value must not be NaN.
__device__ __forceinline__ Choice warp_min(Choice mine) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  const uint64_t bits = __double_as_longlong(mine.value + 0.0);  // adding zero turns -0 into +0
  const uint64_t key = bits & kSign ? ~bits : bits | kSign;
  const unsigned high = warp_min(static_cast<unsigned>(key >> 32));
  const unsigned low = warp_min(key >> 32 == high ? static_cast<unsigned>(key) : ~0u);
  const uint64_t best = uint64_t{high} << 32 | low;
  const unsigned index = warp_min(key == best ? static_cast<unsigned>(mine.index) : ~0u);
  return {__longlong_as_double(best & kSign ? best ^ kSign : ~best), static_cast<int>(index)};
}

// Two sets of mailboxes used in turn make one barrier enough for each exchange between warps.
struct Mailboxes {
  Choice of_warp[2][kMaxGroups];
};

template <class Cost>
struct CudaTeam {
  int rank, size, group, groups, lane, turn = 0;
  Mailboxes& mailboxes;

  __device__ CudaTeam(Mailboxes& shared)
      : rank(threadIdx.x), size(blockDim.x), group(rank / kWarp), groups(size / kWarp), lane(rank % kWarp),
        mailboxes(shared) {}

  __device__ bool leads() const { return rank == 0; }
  __device__ bool leads_group() const { return lane == 0; }
  // The thread that relaxes a slot also closes it, so a search step needs no barrier for that.
  __device__ bool owns(int slot) const { return (slot & (size - 1)) == rank; }
  __device__ void allow_interrupt(int64_t) const {}
  __device__ void forget_slots(const Problem<Cost>&) const {}
  __device__ void column_replaced(const Problem<Cost>&, const State<Cost>&, int) const {}

  // False for the threads that are no longer needed. One warp needs no block barrier.
  __device__ bool shrink_for(int rows) {
    if (rows > kRowsForOneWarp) return true;
    size = kWarp;
    groups = 1;
    return group == 0;
  }

  __device__ void sync() const {
    if (groups == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  __device__ Choice min(Choice mine) {
    mine = warp_min(mine);
    if (groups == 1) return mine;
    Choice* posted = mailboxes.of_warp[turn ^= 1];
    if (lane == 0) posted[group] = mine;
    __syncthreads();
    return warp_min(posted[lane & (groups - 1)]);
  }

  // The leader's value, after a barrier.
  __device__ int broadcast(int value) {
    if (groups == 1) {
      __syncwarp();
      return __shfl_sync(kWholeWarp, value, 0);
    }
    Choice* posted = mailboxes.of_warp[turn ^= 1];
    if (rank == 0) posted->index = value;
    __syncthreads();
    return posted->index;
  }

  // The cheapest column, with value -inf if any cost is NaN.
  __device__ Choice scan_row(const Problem<Cost>& problem, int row) const {
    return warp_min(cheapest(lane, problem.cols, kWarp, [&](int col) {
      const Cost cost = problem.at(row, col);
      return cost == cost ? cost : static_cast<Cost>(-kInf);
    }));
  }

  __device__ Choice cheapest_free(const Problem<Cost>& problem, const State<Cost>& state, int row) {
    return min(cheapest(rank, problem.cols, size, [&](int col) { return problem.at(row, col) + state.taken[col]; }));
  }

  __device__ BestTwo best_two(const Problem<Cost>& problem, const State<Cost>& state, int row) const {
    BestTwo mine{{kInf, 0}, kInf};
#pragma unroll 4
    for (int col = lane; col < problem.cols; col += kWarp) {
      const double total = problem.at(row, col) + state.price[col];
      if (total < mine.best.value) {
        mine = {{total, col}, mine.best.value};
      } else if (total < mine.second) {
        mine.second = total;
      }
    }
    const Choice best = warp_min(mine.best);
    return {best, warp_min(Choice{mine.best.index == best.index ? mine.second : mine.best.value, 0}).value};
  }

  // Shortens the distances of open slots through `row`, and returns the nearest open slot.
  __device__ Choice relax(const Problem<Cost>& problem, State<Cost>& state, int row, double offset) {
    return min(cheapest(rank, state.slots, size, [&](int slot) {
      const double cost = row == kPool ? 0 : problem.at(row, state.column[slot]);
      const double through_row = offset + (cost - state.dual[slot]);
      if (!(through_row < state.distance[slot])) return state.distance[slot];
      state.reached_from[slot] = row;
      return state.distance[slot] = through_row;
    }));
  }

 private:
  // This thread's share of a minimum. NaN is skipped.
  template <class Read>
  static __device__ __forceinline__ Choice cheapest(int first, int count, int step, Read read) {
    auto lowest = static_cast<decltype(read(0))>(kInf);
    int lowest_at = 0;
#pragma unroll 4
    for (int index = first; index < count; index += step) {
      const auto value = read(index);
      if (value < lowest) {
        lowest = value;
        lowest_at = index;
      }
    }
    return {lowest, lowest_at};
  }
};

}  // namespace
}  // namespace fastdetr
