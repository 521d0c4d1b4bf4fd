// The widest vectors this build allows.
#pragma once

#include "common/inline.h"
#include "common/instruction_sets.h"

namespace fastdetr {
namespace {

#if defined(__AVX512F__)
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx512;
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx2;
constexpr int kVectorBytes = 32;
#else
constexpr InstructionSet kInstructionSet = InstructionSet::kPortable;
constexpr int kVectorBytes = 16;
#endif

template <class Item, int Lanes>
struct VectorOf {
  typedef Item type __attribute__((vector_size(sizeof(Item) * Lanes)));
};
template <class Item, int Lanes = kVectorBytes / sizeof(Item)>
using Vector = typename VectorOf<Item, Lanes>::type;

template <int Lanes, class Item>
FASTDETR_INLINE Vector<Item, Lanes> load(const Item* from) {
  Vector<Item, Lanes> lanes;
  __builtin_memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class Item, class Lanes>
FASTDETR_INLINE void store(Item* to, Lanes lanes) {
  __builtin_memcpy(to, &lanes, sizeof lanes);
}

}  // namespace
}  // namespace fastdetr
