// Bertsekas' auction with epsilon scaling. It is only nearly optimal, so its prices serve as the
// starting duals of shortest_path.h, whose searches they make short and whose result is exact.
#pragma once

#include "assignment/shortest_path.h"

namespace fastdetr {
namespace {

constexpr double kEpsilonDecay = 5;
constexpr double kFinalEpsilonPerRow = 0.05;  // as a share of spread / rows
constexpr int kBidsPerRowAndPhase = 200;      // past this it is a price war, or infeasible
constexpr int kExactBidsPerRow = 4;
constexpr int kRowsWorthSquareStart = 48;

// The scale of the cost differences within a row, from one sample of each.
template <class Team, class Cost>
FASTDETR_TEAM double cost_spread(Team& team, const Problem<Cost>& problem, const State<Cost>& state) {
  Choice widest{0, 0};
  for (int row = team.rank; row < problem.rows; row += team.size) {
    const double gap = problem.at(row, row) - state.spare_cost[row];
    if (gap < kInf && -gap < widest.value) widest.value = -gap;
  }
  return -team.min(widest).value;
}

// Rows bid in turn until each holds a column or the budget is spent; returns how many hold none.
// The groups of a team bid at once, and the leader accepts their bids in a fixed order, so the
// result never depends on timing.
template <class Team, class Cost>
FASTDETR_TEAM int bid(Team& team, const Problem<Cost>& problem, State<Cost>& state, double epsilon, double spread,
                      int bids_per_row) {
  for (int col = team.rank; col < problem.cols; col += team.size) state.holder[col] = kNone;
  for (int row = team.rank; row < problem.rows; row += team.size) state.waiting[row] = row;
  team.sync();
  const auto in_ring = [rows = problem.rows](int place) { return place < rows ? place : place - rows; };
  int first = 0, waiting = problem.rows;
  for (int budget = bids_per_row * problem.rows; waiting > 0 && budget > 0;) {
    const int bidders = waiting < team.groups ? waiting : team.groups;
    if (team.group < bidders) {
      const BestTwo options = team.best_two(problem, state, state.waiting[in_ring(first + team.group)]);
      const double margin = options.second - options.best.value;
      const int column = options.best.index;
      const double raise = (margin < spread ? margin : spread) + epsilon;
      if (team.leads_group()) state.bids[team.group] = {state.price[column] + raise, column};
    }
    team.sync();
    int losers = 0;
    if (team.leads()) {
      for (int bidder = 0; bidder < bidders; ++bidder) {
        const Choice offer = state.bids[bidder];
        int loser = state.waiting[in_ring(first + bidder)];
        const int holder = state.holder[offer.index];
        if (holder == kNone || offer.value > state.price[offer.index]) {
          state.holder[offer.index] = loser;
          state.price[offer.index] = offer.value;
          loser = holder;
        }
        if (loser != kNone) state.waiting[in_ring(in_ring(first + waiting) + losers++)] = loser;
      }
    }
    waiting += team.broadcast(losers) - bidders;
    first = in_ring(first + bidders);
    budget -= bidders;
    team.allow_interrupt(problem.cols);
  }
  return waiting;
}

// A column nobody holds must be as cheap as any held one, or rows would shun it for no reason.
template <class Team, class Cost>
FASTDETR_TEAM void level_prices(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  Choice lowest{kInf, 0};
  for (int col = team.rank; col < problem.cols; col += team.size) {
    if (state.holder[col] != kNone && state.price[col] < lowest.value) lowest.value = state.price[col];
  }
  const double floor = team.min(lowest).value;
  for (int col = team.rank; col < problem.cols; col += team.size) {
    state.price[col] = state.holder[col] == kNone ? 0 : state.price[col] - floor;
  }
  team.sync();
}

// Opens an ownerless slot for each column the auction sold; false if it was abandoned.
template <class Team, class Cost>
FASTDETR_TEAM bool start_from_auction(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  const double spread = cost_spread(team, problem, state);
  const double final_epsilon = spread * kFinalEpsilonPerRow / problem.rows;
  if (!(final_epsilon > 0)) return false;
  for (int col = team.rank; col < problem.cols; col += team.size) state.price[col] = 0;
  for (double epsilon = spread; epsilon > final_epsilon;) {
    epsilon /= kEpsilonDecay;
    if (bid(team, problem, state, epsilon, spread, kBidsPerRowAndPhase) > 0) return false;
    level_prices(team, problem, state);
  }
  for (int col = team.rank; col < problem.cols; col += team.size) {
    if (state.holder[col] != kNone) open_slot(state, state.holder[col], col, kNone, -state.price[col]);
  }
  state.slots = problem.rows;
  team.sync();
  return true;
}

// Jonker and Volgenant's start for a square problem, where no column stays free and so any duals
// will do: column minima, then a few bids with epsilon zero, whose winners are exactly optimal.
// False if many rows are left over. That means ties, which a greedy start handles better.
template <class Team, class Cost>
FASTDETR_TEAM bool start_square(Team& team, const Problem<Cost>& problem, State<Cost>& state) {
  const double spread = cost_spread(team, problem, state);
  if (!(spread > 0)) return false;
  double* const price = state.price;
  const Problem<Cost> costs = problem;  // a copy, which the stores below cannot alias
  for (int col = team.rank; col < costs.cols; col += team.size) price[col] = -kInf;
  for (int row = 0; row < costs.rows; ++row) {
    const double row_minimum = state.spare_cost[row];
    for (int col = team.rank; col < costs.cols; col += team.size) {
      const double reduced = row_minimum - costs.at(row, col);
      price[col] = reduced > price[col] ? reduced : price[col];
    }
  }
  Choice lowest{0, 0};
  for (int col = team.rank; col < costs.cols; col += team.size) {
    if (price[col] < lowest.value) lowest.value = price[col];
  }
  if (team.min(lowest).value == -kInf) return false;
  if (bid(team, problem, state, 0, spread, kExactBidsPerRow) > problem.rows / 5) return false;
  for (int col = team.rank; col < costs.cols; col += team.size) {
    open_slot(state, col, col, state.holder[col], -price[col]);
    if (state.holder[col] != kNone) state.slot_of_row[state.holder[col]] = col;
    state.spare_cost[col] = kInf;
  }
  state.slots = problem.rows;
  team.sync();
  return true;
}

// Prices far above the matched costs (from a 1e30 that stands for "forbidden", say) round away the
// differences between those costs, and the result cannot be trusted.
template <class Team, class Cost>
FASTDETR_TEAM bool prices_kept_precision(Team& team, const Problem<Cost>& problem, const State<Cost>& state) {
  Choice cost{0, 0}, price{0, 0};  // the largest magnitudes, negated
  for (int slot = team.rank; slot < problem.rows; slot += team.size) {
    const double size = fabs(static_cast<double>(problem.at(state.owner[slot], state.column[slot])));
    if (-size < cost.value) cost.value = -size;
  }
  for (int col = team.rank; col < problem.cols; col += team.size) {
    if (-fabs(state.price[col]) < price.value) price.value = -fabs(state.price[col]);
  }
  const double largest_cost = -team.min(cost).value;
  return -team.min(price).value <= 1024 * largest_cost;
}

}  // namespace
}  // namespace fastdetr
