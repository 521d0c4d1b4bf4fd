// Built once per instruction set.
#include "assignment/cpu_worker.h"

#include "assignment/cpu_team.h"
#include "assignment/solve.h"

namespace fastdetr {
namespace {

// Copies in strips of columns, so that reads and writes both use whole cache lines.
template <class Cost>
void make_rows_contiguous(Problem<Cost>& problem, Cost* copy) {
  constexpr int kStrip = 16;
  const Problem<Cost> source = problem;
  const int64_t stride = padded(source.cols);
  for (int first = 0; first < source.cols; first += kStrip) {
    const int width = source.cols - first < kStrip ? source.cols - first : kStrip;
    for (int row = 0; row < source.rows; ++row) {
      Cost* to = copy + row * stride + first;
      if (width == kStrip) {
        for (int col = 0; col < kStrip; ++col) to[col] = source.at(row, first + col);
      } else {
        for (int col = 0; col < width; ++col) to[col] = source.at(row, first + col);
      }
    }
  }
  problem.cost = copy;
  problem.row_stride = stride;
  problem.col_stride = 1;
}

template <class Cost>
void solve_one(const Batch& batch, int64_t index, Worker& worker) {
  Problem<Cost> problem(batch, index);
  const size_t rows = problem.rows;
  const size_t state = state_bytes<Cost>(problem.rows, problem.cols);
  const size_t filled = sizeof(int) * padded(problem.rows + 1);
  const size_t by_slot = sizeof(Cost) * (rows + 1) * padded(problem.rows);
  const size_t copy = problem.col_stride == 1 ? 0 : sizeof(Cost) * rows * padded(problem.cols);
  char* memory = worker.scratch(state + filled + by_slot + copy);
  if (copy) make_rows_contiguous(problem, reinterpret_cast<Cost*>(memory + state + filled + by_slot));
  CpuTeam<Cost> team{reinterpret_cast<Cost*>(memory + state + filled), reinterpret_cast<int*>(memory + state), worker};
  solve(team, batch, index, problem, memory);
}

}  // namespace

template <>
void solve_problem<kInstructionSet>(const Batch& batch, int64_t index, Worker& worker) {
  if (batch.is_double) {
    solve_one<double>(batch, index, worker);
  } else {
    solve_one<float>(batch, index, worker);
  }
}

}  // namespace fastdetr
