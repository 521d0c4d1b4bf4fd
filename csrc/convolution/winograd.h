// relu(conv3x3(x) + bias) on a CPU by Winograd's F(4x4, 3x3), with a quarter of the products.
//
// Each 6x6 patch of the input is mixed so that its 4x4 outputs need one matrix product per place in the patch.
#pragma once

#include <cstdint>
#include <string>

#include "common/instruction_sets.h"
#include "common/threads.h"

namespace fastdetr::winograd {

constexpr int kTile = 4, kPatch = 6, kPlaces = kPatch * kPatch;
constexpr int kPanel = 64;     // features whose filters lie together
constexpr int kRows = 6;       // tiles that a product holds in registers
constexpr int kMostRows = 36;  // tiles in a task, so that their mixed patches stay in cache
// The interpolation points are 0, +-kNear, +-kFar and infinity. These round less than the usual 1 and 2.
constexpr float kNear = 0.625f, kFar = 1.5f;

// Images are [batch, height, width, channels or features]. Both counts are multiples of kPanel.
struct Convolution {
  const float* input;
  const float* filters;  // from mix_filters
  const float* bias;
  float* output;
  int64_t batch, height, width, channels, features;
};

// Some tiles, counted across rows and then images, and some panels of features.
struct Task {
  int64_t first_tile, tiles, first_panel, end_panel;
};

// A place's plane holds a row for each tile. Its length is off a power of two, or all 36 would share cache sets.
constexpr int64_t kPlanePadding = 16;

// `scratch` has kPlaces planes for the channels, then as many for a panel.
template <InstructionSet>
void run_task(const Convolution& convolution, const Task& task, float* scratch);

// [3, 3, channels, features] to [features / kPanel, kPlaces, channels, kPanel].
void mix_filters(const float* weight, float* filters, int64_t channels, int64_t features, int threads);
void convolve(const Convolution& convolution, const Threads& threads, const std::string& instruction_set);

}  // namespace fastdetr::winograd
