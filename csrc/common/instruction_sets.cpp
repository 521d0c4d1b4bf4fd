#include "common/instruction_sets.h"

#include <stdexcept>

namespace fastdetr {
namespace {

struct NamedSet {
  const char* name;
  InstructionSet set;
};

// The features asked for here are those that CMakeLists.txt turns on for each build.
std::vector<NamedSet> detect() {
  std::vector<NamedSet> found;
#ifdef FASTDETR_X86
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", InstructionSet::kAvx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", InstructionSet::kAvx2});
#endif
  found.push_back({"portable", InstructionSet::kPortable});
  return found;
}

const std::vector<NamedSet>& supported() {
  static const std::vector<NamedSet> sets = detect();
  return sets;
}

}  // namespace

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const NamedSet& entry : supported()) names.push_back(entry.name);
  return names;
}

InstructionSet instruction_set_named(const std::string& name) {
  for (const NamedSet& entry : supported()) {
    if (name == entry.name) return entry.set;
  }
  throw std::invalid_argument("this CPU cannot run " + name + " code");
}

}  // namespace fastdetr
