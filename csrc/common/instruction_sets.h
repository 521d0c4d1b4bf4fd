// Each op's inner loops are built once per instruction set, and one build is picked at run time.
//
// Such a file defines `template <> function<kInstructionSet>`, and gives all else internal linkage. It calls no
// standard-library templates: the linker could pick their AVX copies for code that must run on any CPU.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

namespace fastdetr {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

// What this CPU can run, fastest first.
std::vector<std::string> cpu_instruction_sets();

// Throws std::invalid_argument unless this CPU can run it.
InstructionSet instruction_set_named(const std::string& name);

// Picks one build of a function: `pick_build(name, [](auto set) { return &function<set()>; })`.
template <class Pick>
auto pick_build(const std::string& name, Pick pick) {
  [[maybe_unused]] const InstructionSet set = instruction_set_named(name);
#ifdef FASTDETR_X86
  if (set == InstructionSet::kAvx512) return pick(std::integral_constant<InstructionSet, InstructionSet::kAvx512>{});
  if (set == InstructionSet::kAvx2) return pick(std::integral_constant<InstructionSet, InstructionSet::kAvx2>{});
#endif
  return pick(std::integral_constant<InstructionSet, InstructionSet::kPortable>{});
}

}  // namespace fastdetr
