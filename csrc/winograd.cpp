// Prepares the filters, and spreads a convolution over threads.
#include "winograd.h"

#include <algorithm>
#include <new>
#include <stdexcept>

#include "cpu_worker.h"

namespace fastdetr::winograd {
namespace {

int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

Runner* runner_for(const std::string& instruction_set) {
#ifdef FASTDETR_X86
  if (instruction_set == "avx512") return run_avx512;
  if (instruction_set == "avx2") return run_avx2;
#endif
  throw std::invalid_argument("there is no " + instruction_set + " Winograd convolution");
}

}  // namespace

void mix_filters(const float* weight, float* filters, int64_t channels, int64_t features, int threads) {
  // Each point's powers, over the product of its distances to the other points.
  constexpr double a = kNear, b = kFar, n = 2 * a * a * (a * a - b * b), f = 2 * b * b * (b * b - a * a);
  constexpr double mix[kPatch][3] = {
      {1 / (a * a * b * b), 0, 0}, {1 / n, a / n, a * a / n},  {1 / n, -a / n, a * a / n},
      {1 / f, b / f, b * b / f},   {1 / f, -b / f, b * b / f}, {0, 0, 1}};
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t panel = 0; panel < features / kPanel; ++panel) {
    for (int place = 0; place < kPlaces; ++place) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        double sums[kPanel] = {};
        for (int tap = 0; tap < 9; ++tap) {
          const double factor = mix[place / kPatch][tap / 3] * mix[place % kPatch][tap % 3];
          const float* taps = weight + (tap * channels + channel) * features + panel * kPanel;
          for (int feature = 0; feature < kPanel; ++feature) sums[feature] += factor * taps[feature];
        }
        std::copy_n(sums, kPanel, filters + ((panel * kPlaces + place) * channels + channel) * kPanel);
      }
    }
  }
}

void convolve(const Convolution& c, int threads, const std::string& instruction_set) {
  Runner* const run = runner_for(instruction_set);
  const int64_t tiles = c.batch * divide_up(c.height, kTile) * divide_up(c.width, kTile);
  if (tiles == 0) return;
  // Blocks of tiles, as many for each thread. Too few for the threads are split by features, which mixes them twice.
  const int64_t groups = divide_up(tiles, kRows), panels = c.features / kPanel;
  int64_t blocks = divide_up(groups, kMostRows / kRows);
  if (blocks > threads) blocks = std::min(groups, divide_up(blocks, threads) * threads);
  const int64_t splits = std::clamp<int64_t>(threads / blocks, 1, panels);
  const size_t bytes = sizeof(float) * kPlaces * (kMostRows * (c.channels + kPanel) + 2 * kPlanePadding);
  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    Scratch scratch;
#pragma omp for schedule(dynamic) nowait
    for (int64_t index = 0; index < blocks * splits; ++index) {
      const int64_t block = index / splits, split = index % splits;
      const int64_t first = block * groups / blocks * kRows;
      const int64_t end = std::min(tiles, (block + 1) * groups / blocks * kRows);
      float* memory = reinterpret_cast<float*>(scratch.reserve(bytes));
      if (memory) run(c, {first, end - first, split * panels / splits, (split + 1) * panels / splits}, memory);
      enough_memory = enough_memory && memory;
    }
  }
  if (!enough_memory) throw std::bad_alloc();
}

}  // namespace fastdetr::winograd
