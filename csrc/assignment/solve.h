// One problem from its costs to its result, for any team (see problem.h).
#pragma once

#include "assignment/auction.h"

namespace fastdetr {
namespace {

// Empties the state, checks every cost and finds each row's cheapest column.
template <class Team, class Cost>
FASTDETR_TEAM Status prepare(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  state.slots = 0;
  state.level = 0;
  team.forget_slots(problem);
  for (int col = team.rank; col < problem.cols; col += team.size) state.taken[col] = 0;
  for (int slot = team.rank; slot < padded(problem.rows); slot += team.size) {
    state.distance[slot] = kClosed;
    state.dual[slot] = 0;
    state.slot_of_row[slot] = kNone;
  }
  Choice worst{0, 0};  // lowest for an invalid cost, next lowest for a row with no allowed column
  for (int row = team.group; row < problem.rows; row += team.groups) {
    const Choice cheapest = team.scan_row(problem, row);
    if (cheapest.value == -kInf) worst = {-2, kInvalidCost};
    if (cheapest.value == kInf && worst.value == 0) worst = {-1, kInfeasible};
    if (team.leads_group()) {
      state.spare_cost[row] = cheapest.value;
      state.spare[row] = cheapest.index;
    }
  }
  team.sync();
  return static_cast<Status>(team.min(worst).index);
}

template <class Team, class Cost>
FASTDETR_TEAM void solve(Team& team, const Batch& batch, int64_t index, const Problem<Cost>& problem,
                         char* memory) {
  int64_t* query_of_target = batch.query_of_target + index * batch.capacity;
  for (int target = team.rank; target < batch.capacity; target += team.size) query_of_target[target] = kNone;

  State<Cost> state(memory, problem.rows, problem.cols);
  Status status = problem.count_is_valid ? prepare(team, problem, state) : kInvalidCount;
  bool matched = problem.rows == 0;
  const bool is_square = problem.rows == problem.cols && problem.rows >= kRowsWorthSquareStart;
  if (status == kSolved && !matched && (batch.auction || is_square)) {
    if (batch.auction ? start_from_auction(team, problem, state) : start_square(team, problem, state)) {
      matched = augment_unmatched(team, problem, state) == kSolved && prices_kept_precision(team, problem, state);
      team.sync();
      if (!matched) prepare(team, problem, state);
    }
  }
  if (status == kSolved && !matched) {
    if (!team.shrink_for(problem.rows)) return;
    start_greedily(team, problem, state);
    status = augment_unmatched(team, problem, state);
  }

  if (team.leads()) batch.status[index] = status;
  if (status != kSolved) return;
  for (int slot = team.rank; slot < problem.rows; slot += team.size) {
    const int row = state.owner[slot], column = state.column[slot];
    query_of_target[problem.rows_are_targets ? row : column] = problem.rows_are_targets ? column : row;
  }
}

}  // namespace
}  // namespace fastdetr
