// Prepares the filters, and spreads a convolution over threads.
#include "convolution/winograd.h"

#include <algorithm>

namespace fastdetr::winograd {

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

void convolve(const Convolution& c, const Threads& threads, const std::string& instruction_set) {
  const auto run = pick_build(instruction_set, [](auto set) { return &run_task<set()>; });
  const int64_t tiles = c.batch * divide_up(c.height, kTile) * divide_up(c.width, kTile);
  if (tiles == 0) return;
  // Blocks of tiles, as many for each thread. Too few for the threads are split by features, which mixes them twice.
  const int64_t groups = divide_up(tiles, kRows), panels = c.features / kPanel;
  int64_t blocks = divide_up(groups, kMostRows / kRows);
  if (blocks > threads.count) blocks = std::min(groups, divide_up(blocks, threads.count) * threads.count);
  const int64_t splits = std::clamp<int64_t>(threads.count / blocks, 1, panels);
  const size_t bytes = sizeof(float) * kPlaces * (kMostRows * (c.channels + kPanel) + 2 * kPlanePadding);
  run_tasks(blocks * splits, threads, [&](int64_t index, Worker& worker) {
    const int64_t block = index / splits, split = index % splits;
    const int64_t first = block * groups / blocks * kRows;
    const int64_t end = std::min(tiles, (block + 1) * groups / blocks * kRows);
    const Task task{first, end - first, split * panels / splits, (split + 1) * panels / splits};
    run(c, task, reinterpret_cast<float*>(worker.scratch(bytes)));
  });
}

}  // namespace fastdetr::winograd
