// The Hungarian method as shortest augmenting paths, with fp64 duals.
#pragma once

#include "assignment/problem.h"

namespace fastdetr {
namespace {

template <class Cost>
FASTDETR_TEAM void open_slot(State<Cost>& state, int slot, int column, int owner, double dual) {
  state.column[slot] = column;
  state.owner[slot] = owner;
  state.dual[slot] = dual;
  state.distance[slot] = kInf;
  state.taken[column] = static_cast<Cost>(kInf);
}

// Gives each row its cheapest column unless an earlier row has it. With zero duals that is optimal
// for the rows it serves, which on trained predictions is most of them.
template <class Team, class Cost>
FASTDETR_TEAM void start_greedily(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  int slots = 0;
  if (team.leads()) {
    for (int row = 0; row < problem.rows; ++row) {
      const int column = state.spare[row];
      if (state.taken[column] != 0) continue;
      state.slot_of_row[row] = slots;
      open_slot(state, slots++, column, row, 0);
    }
  }
  state.slots = team.broadcast(slots);
}

// Returns `column` to the free pool, where it may be some rows' new cheapest.
template <class Team, class Cost>
FASTDETR_TEAM void release_column(Team& team, const Problem<Cost>& problem, State<Cost>& state, int column) {
  for (int row = team.rank; row < problem.rows; row += team.size) {
    const double cost = problem.at(row, column);
    if (cost < state.spare_cost[row]) {
      state.spare_cost[row] = cost;
      state.spare[row] = column;
    }
  }
  if (team.leads()) state.taken[column] = 0;
}

// The shortest way found from the starting row into the pool of free columns.
struct PoolEntry {
  double distance = kInf;
  int row = kNone, column = kNone;
};

template <class Team, class Cost>
FASTDETR_TEAM void offer_spare(Team& team, const Problem<Cost>& problem, State<Cost>& state, int row,
                               double offset, PoolEntry& entry) {
  Choice spare{state.spare_cost[row], state.spare[row]};
  if (!(offset + (spare.value - state.level) < entry.distance)) return;
  if (state.taken[spare.index] != 0) {
    spare = team.cheapest_free(problem, state, row);
    team.sync();
    if (team.leads()) {
      state.spare_cost[row] = spare.value;
      state.spare[row] = spare.index;
    }
  }
  const double distance = offset + (spare.value - state.level);
  if (distance < entry.distance) entry = {distance, row, spare.index};
}

// Matches `start` along a shortest path (Dijkstra on reduced costs); false if there is none.
//
// From a greedy start a path ends at a free column, which opens a slot. After bidding all slots
// exist, and a path ends at one without an owner. It may then cross the pool on its way: it takes a
// free column and hands one back, which keeps free columns at the highest dual, as optimality needs.
template <class Team, class Cost>
FASTDETR_TEAM bool augment(Team& team, const Problem<Cost>& problem, State<Cost>& state, int start) {
  PoolEntry entry;
  bool crossed_pool = false;
  int row = start;
  double offset = 0;  // distance to `row`, less its dual
  Choice end;
  // Each pass closes one slot or the pool, so there are at most slots + 2.
  for (;;) {
    end = team.relax(problem, state, row, offset);
    if (!crossed_pool) {
      offer_spare(team, problem, state, row, offset, entry);
      // The pool wins ties, so equal costs end a search at once.
      if (entry.distance <= end.value && entry.distance < kInf) {
        if (state.slots < problem.rows) {
          end = {entry.distance, state.slots};
          break;
        }
        crossed_pool = true;
        row = kPool;
        offset = entry.distance + state.level;
        continue;
      }
    }
    if (!(end.value < kInf)) return false;
    row = state.owner[end.index];
    if (row == kNone) break;
    offset = end.value - (problem.at(row, state.column[end.index]) - state.dual[end.index]);
    if (team.owns(end.index)) {
      state.distance[end.index] = kClosed;
      state.closed_at[end.index] = end.value;
    }
  }
  team.sync();

  for (int slot = team.rank; slot < state.slots; slot += team.size) {
    const bool closed = state.distance[slot] != state.distance[slot];
    state.dual[slot] -= end.value - (closed ? state.closed_at[slot] : end.value);
    state.distance[slot] = kInf;
  }
  if (crossed_pool) state.level -= end.value - entry.distance;
  const bool opens_slot = end.index == state.slots;
  state.slots += opens_slot;
  team.sync();

  int released = kNone;
  if (team.leads()) {
    if (opens_slot) state.reached_from[end.index] = kPool;
    for (int slot = end.index; slot != kNone;) {
      int new_owner = static_cast<int>(state.reached_from[slot]);
      if (new_owner == kPool) {
        new_owner = entry.row;
        if (!opens_slot) released = state.column[slot];
        open_slot(state, slot, entry.column, new_owner, state.level);
        if (!opens_slot) team.column_replaced(problem, state, slot);
      }
      state.owner[slot] = new_owner;
      const int vacated = state.slot_of_row[new_owner];
      state.slot_of_row[new_owner] = slot;
      slot = vacated;
    }
  }
  if (crossed_pool) {
    released = team.broadcast(released);
    if (released != kNone) release_column(team, problem, state, released);
  }
  team.sync();
  return true;
}

template <class Team, class Cost>
FASTDETR_TEAM Status augment_unmatched(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  for (int row = 0; row < problem.rows; ++row) {
    if (state.slot_of_row[row] != kNone) continue;
    if (!augment(team, problem, state, row)) return kInfeasible;
    team.allow_interrupt(int64_t{problem.rows} * problem.cols);
  }
  return kSolved;
}

}  // namespace
}  // namespace fastdetr
