// A team of one CPU thread, with the inner loops on the widest vectors this build allows.
#pragma once

#include <type_traits>
#include <utility>

#include "assignment/problem.h"
#include "common/threads.h"
#include "common/vector.h"

namespace fastdetr {
namespace {

// Lane by lane, because a copy through memory would keep the caller's accumulator on the stack.
template <class Item, int First, class Lanes, int... Lane>
FASTDETR_INLINE Vector<Item, sizeof...(Lane)> lanes_from(Lanes lanes, std::integer_sequence<int, Lane...>) {
  return Vector<Item, sizeof...(Lane)>{lanes[First + Lane]...};
}

template <class Item, int Lanes>
FASTDETR_INLINE Item lowest_lane(Vector<Item, Lanes> lanes) {
  if constexpr (Lanes == 2) {
    return lanes[0] < lanes[1] ? lanes[0] : lanes[1];
  } else {
    constexpr auto half = std::make_integer_sequence<int, Lanes / 2>{};
    const auto low = lanes_from<Item, 0>(lanes, half), high = lanes_from<Item, Lanes / 2>(lanes, half);
    return lowest_lane<Item, Lanes / 2>(low < high ? low : high);
  }
}

// A running minimum that skips NaN and gives ties to the lowest index, whatever the vector width.
// Indices are as wide as the values, so that one mask serves both.
template <class Item>
struct RunningMin {
  static constexpr int kLanes = kVectorBytes / sizeof(Item);
  using Index = std::conditional_t<sizeof(Item) == 8, int64_t, int32_t>;
  Vector<Item> values = Vector<Item>{} + static_cast<Item>(kInf);
  Vector<Index> firsts = {};

  FASTDETR_INLINE void add(Vector<Item> lanes, int first) {
    firsts = lanes < values ? Vector<Index>{} + first : firsts;
    values = lanes < values ? lanes : values;
  }

  FASTDETR_INLINE Vector<Index> indices() const {
    Vector<Index> lane_numbers;
    for (int lane = 0; lane < kLanes; ++lane) lane_numbers[lane] = lane;
    return firsts + lane_numbers;
  }

  FASTDETR_INLINE Choice result() const {
    const Item value = lowest_lane<Item, kLanes>(values);
    const Vector<Index> winners = values == value ? indices() : Vector<Index>{} + INT32_MAX;
    return {value, static_cast<int>(lowest_lane<Index, kLanes>(winners))};
  }
};

// Rows of `Problem` must be contiguous.
template <class Cost>
struct CpuTeam {
  static constexpr int rank = 0, size = 1, group = 0, groups = 1;
  static constexpr int kCostLanes = kVectorBytes / sizeof(Cost), kDualLanes = kVectorBytes / sizeof(double);

  // costs[row][slot], so that a search reads contiguous memory. A row is filled when a search first
  // reaches it, and `filled[row]` says how far. One more row, of zeros, stands for the pool.
  Cost* costs_by_slot;
  int* filled;
  Worker& worker;

  bool leads() const { return true; }
  bool leads_group() const { return true; }
  bool owns(int) const { return true; }
  bool shrink_for(int) const { return true; }
  void sync() const {}
  void allow_interrupt(int64_t work) const { worker.allow_interrupt(work); }
  Choice min(Choice choice) const { return choice; }
  int broadcast(int value) const { return value; }

  void forget_slots(const Problem<Cost>& problem) {
    for (int row = 0; row <= problem.rows; ++row) filled[row] = 0;
  }

  void column_replaced(const Problem<Cost>& problem, const State<Cost>& state, int slot) {
    for (int row = 0; row < problem.rows; ++row) {
      if (filled[row] > slot) cached_row(problem, row)[slot] = problem.at(row, state.column[slot]);
    }
  }

  // The cheapest column, with value -inf if any cost is NaN.
  Choice scan_row(const Problem<Cost>& problem, int row) const {
    const Cost* costs = problem.cost + row * problem.row_stride;
    return cheapest(problem.cols, [&](auto lanes, int col) {
      const auto cost = load<lanes>(costs + col);
      return cost == cost ? cost : decltype(cost){} - static_cast<Cost>(kInf);
    });
  }

  Choice cheapest_free(const Problem<Cost>& problem, const State<Cost>& state, int row) const {
    const Cost* costs = problem.cost + row * problem.row_stride;
    return cheapest(problem.cols, [&](auto lanes, int col) {
      return load<lanes>(costs + col) + load<lanes>(state.taken + col);
    });
  }

  BestTwo best_two(const Problem<Cost>& problem, const State<Cost>& state, int row) const {
    const Cost* costs = problem.cost + row * problem.row_stride;
    RunningMin<double> best;
    Vector<double> seconds = best.values;
    int col = 0;
    for (; col + kDualLanes <= problem.cols; col += kDualLanes) {
      const Vector<double> total = widen(costs + col) + load<kDualLanes>(state.price + col);
      const Vector<double> loser = total < best.values ? best.values : total;
      seconds = loser < seconds ? loser : seconds;
      best.add(total, col);
    }
    BestTwo two{best.result(), 0};
    two.second = lowest_lane<double, kDualLanes>(best.indices() == two.best.index ? seconds : best.values);
    for (; col < problem.cols; ++col) {
      const double total = costs[col] + state.price[col];
      if (total < two.best.value) {
        two = {{total, col}, two.best.value};
      } else if (total < two.second) {
        two.second = total;
      }
    }
    return two;
  }

  // Shortens the distances of open slots through `row`, and returns the nearest open slot.
  Choice relax(const Problem<Cost>& problem, State<Cost>& state, int row, double offset) {
    const Cost* costs = costs_of(problem, state, row);
    const double* duals = state.dual;
    double* distances = state.distance;
    int64_t* reached_from = state.reached_from;
    RunningMin<double> nearest;
    for (int slot = 0, slots = state.slots; slot < slots; slot += kDualLanes) {
      const Vector<double> through_row = offset + (widen(costs + slot) - load<kDualLanes>(duals + slot));
      const Vector<double> known = load<kDualLanes>(distances + slot);
      const Vector<double> distance = through_row < known ? through_row : known;
      store(distances + slot, distance);
      store(reached_from + slot,
            through_row < known ? Vector<int64_t>{} + row : load<kDualLanes>(reached_from + slot));
      nearest.add(distance, slot);
    }
    return nearest.result();
  }

 private:
  template <int Count>
  struct LaneCount {
    constexpr operator int() const { return Count; }
  };

  static FASTDETR_INLINE Vector<double> widen(const Cost* costs) {
    Vector<double> lanes;  // compilers turn this loop into one conversion, unlike their builtin
    for (int lane = 0; lane < kDualLanes; ++lane) lanes[lane] = costs[lane];
    return lanes;
  }

  template <class Read>
  static FASTDETR_INLINE Choice cheapest(int count, Read read) {
    if (count < kCostLanes) {
      Choice best{kInf, 0};
      for (int col = 0; col < count; ++col) {
        const double value = read(LaneCount<1>{}, col)[0];
        if (value < best.value) best = {value, col};
      }
      return best;
    }
    RunningMin<Cost> best;
    const int last = count - kCostLanes;  // the last vector overlaps the one before it
    for (int col = 0; col < last; col += kCostLanes) best.add(read(LaneCount<kCostLanes>{}, col), col);
    best.add(read(LaneCount<kCostLanes>{}, last), last);
    return best.result();
  }

  Cost* cached_row(const Problem<Cost>& problem, int row) const {
    return costs_by_slot + static_cast<size_t>(row) * padded(problem.rows);
  }

  FASTDETR_INLINE const Cost* costs_of(const Problem<Cost>& problem, const State<Cost>& state, int row) {
    const int index = row == kPool ? problem.rows : row;
    Cost* cached = cached_row(problem, index);
    if (row == kPool) {
      for (int slot = filled[index]; slot < state.slots; ++slot) cached[slot] = 0;
    } else {
      const Cost* costs = problem.cost + row * problem.row_stride;
      for (int slot = filled[index]; slot < state.slots; ++slot) cached[slot] = costs[state.column[slot]];
    }
    filled[index] = state.slots;
    return cached;
  }
};

}  // namespace
}  // namespace fastdetr
