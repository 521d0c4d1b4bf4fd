#pragma once

#include "assignment/batch.h"
#include "common/instruction_sets.h"
#include "common/threads.h"

namespace fastdetr {

// Solves one problem of the batch.
template <InstructionSet>
void solve_problem(const Batch& batch, int64_t index, Worker& worker);

}  // namespace fastdetr
