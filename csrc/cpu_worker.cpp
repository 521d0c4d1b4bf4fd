// Built once per instruction set, as FASTDETR_WORKER. It calls no standard-library templates: the
// linker could pick their AVX copies for code that must run on any CPU.
#include "cpu_worker.h"

#include "cpu_team.h"
#include "solve.h"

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
bool solve_one(const Batch& batch, int64_t index, Scratch& scratch) {
  Problem<Cost> problem(batch, index);
  const size_t rows = problem.rows;
  const size_t state = state_bytes<Cost>(problem.rows, problem.cols);
  const size_t filled = sizeof(int) * padded(problem.rows + 1);
  const size_t by_slot = sizeof(Cost) * (rows + 1) * padded(problem.rows);
  const size_t copy = problem.col_stride == 1 ? 0 : sizeof(Cost) * rows * padded(problem.cols);
  char* memory = scratch.reserve(state + filled + by_slot + copy);
  if (!memory) return false;
  if (copy) make_rows_contiguous(problem, reinterpret_cast<Cost*>(memory + state + filled + by_slot));
  CpuTeam<Cost> team{reinterpret_cast<Cost*>(memory + state + filled), reinterpret_cast<int*>(memory + state)};
  solve(team, batch, index, problem, memory);
  return true;
}

}  // namespace

bool FASTDETR_WORKER(const Batch& batch, int64_t index, Scratch& scratch) {
  return batch.is_double ? solve_one<double>(batch, index, scratch) : solve_one<float>(batch, index, scratch);
}

}  // namespace fastdetr
