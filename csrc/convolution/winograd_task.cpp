// Built once per instruction set.
#include "common/floats.h"
#include "convolution/winograd.h"

namespace fastdetr::winograd {
namespace {

constexpr int kVectorsPerRow = kLanes / 4;  // of a product: kRows of these fill three quarters of the registers
constexpr float kNear2 = kNear * kNear, kFar2 = kFar * kFar;

struct Corner {
  int64_t image, top, left;

  Corner(const Convolution& c, int64_t tile) {
    const int64_t down = (c.height + kTile - 1) / kTile, across = (c.width + kTile - 1) / kTile;
    image = tile / (down * across), top = tile / across % down * kTile, left = tile % across * kTile;
  }

  // The index of a pixel near the corner, or -1 outside the image.
  int64_t pixel(const Convolution& c, int row, int column) const {
    const int64_t y = top + row, x = left + column;
    return y < 0 || y >= c.height || x < 0 || x >= c.width ? -1 : (image * c.height + y) * c.width + x;
  }
};

// Six neighbouring values, in place, to their mixtures for the six points.
FASTDETR_INLINE void spread(Floats* d, int step) {
  const Floats d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
  const Floats near_even = d4 - kFar2 * d2, near_odd = d3 - kFar2 * d1;
  const Floats far_even = d4 - kNear2 * d2, far_odd = d3 - kNear2 * d1;
  d[0] = near_even - kNear2 * (d2 - kFar2 * d0);
  d[step] = near_even + kNear * near_odd;
  d[2 * step] = near_even - kNear * near_odd;
  d[3 * step] = far_even + kFar * far_odd;
  d[4 * step] = far_even - kFar * far_odd;
  d[5 * step] = d5 - kFar2 * d3 - kNear2 * near_odd;
}

// The products at the six points, in place, to four neighbouring outputs.
FASTDETR_INLINE void collect(Floats* m, int step) {
  const Floats near_even = m[step] + m[2 * step], near_odd = kNear * (m[step] - m[2 * step]);
  const Floats far_even = m[3 * step] + m[4 * step], far_odd = kFar * (m[3 * step] - m[4 * step]);
  m[0] += near_even + far_even;
  m[step] = near_odd + far_odd;
  m[2 * step] = kNear2 * near_even + kFar2 * far_even;
  m[3 * step] = kNear2 * near_odd + kFar2 * far_odd + m[5 * step];
}

void mix_patch(const Convolution& c, const Corner& corner, float* mixed, int64_t plane) {
  int64_t pixels[kPlaces];
  for (int place = 0; place < kPlaces; ++place) pixels[place] = corner.pixel(c, place / kPatch - 1, place % kPatch - 1);
  for (int64_t channel = 0; channel < c.channels; channel += kLanes) {
    Floats patch[kPlaces];
    for (int place = 0; place < kPlaces; ++place) {
      patch[place] = pixels[place] < 0 ? Floats{} : load<kLanes>(c.input + pixels[place] * c.channels + channel);
    }
    for (int row = 0; row < kPatch; ++row) spread(patch + row * kPatch, 1);
    for (int column = 0; column < kPatch; ++column) spread(patch + column, kPatch);
    for (int place = 0; place < kPlaces; ++place) store(mixed + place * plane + channel, patch[place]);
  }
}

// [kRows, channels] by [channels, kPanel].
void multiply(const float* mixed, const float* filters, float* products, int64_t channels) {
  for (int first = 0; first < kPanel; first += kVectorsPerRow * kLanes) {
    Floats sums[kRows][kVectorsPerRow] = {};
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int row = 0; row < kRows; ++row) {
        const float value = mixed[row * channels + channel];
        for (int part = 0; part < kVectorsPerRow; ++part) {
          sums[row][part] += value * load<kLanes>(filters + channel * kPanel + first + part * kLanes);
        }
      }
    }
#pragma GCC unroll 24
    for (int index = 0; index < kRows * kVectorsPerRow; ++index) {
      const int row = index / kVectorsPerRow, part = index % kVectorsPerRow;
      store(products + row * kPanel + first + part * kLanes, sums[row][part]);
    }
  }
}

void write_tile(const Convolution& c, const Corner& corner, int64_t panel, const float* products, int64_t plane) {
  for (int feature = 0; feature < kPanel; feature += kLanes) {
    Floats tile[kPlaces];
    for (int place = 0; place < kPlaces; ++place) tile[place] = load<kLanes>(products + place * plane + feature);
    for (int column = 0; column < kPatch; ++column) collect(tile + column, kPatch);
    const Floats bias = load<kLanes>(c.bias + panel * kPanel + feature);
    for (int row = 0; row < kTile; ++row) {
      collect(tile + row * kPatch, 1);
      for (int column = 0; column < kTile; ++column) {
        const int64_t pixel = corner.pixel(c, row, column);
        const Floats sum = tile[row * kPatch + column] + bias;
        if (pixel >= 0) store(c.output + pixel * c.features + panel * kPanel + feature, sum < 0 ? Floats{} : sum);
      }
    }
  }
}

}  // namespace

template <>
void run_task<kInstructionSet>(const Convolution& c, const Task& task, float* scratch) {
  const int64_t plane = kMostRows * c.channels + kPlanePadding, product_plane = kMostRows * kPanel + kPlanePadding;
  float *mixed = scratch, *products = scratch + kPlaces * plane;
  const int64_t rows = (task.tiles + kRows - 1) / kRows * kRows;
  for (int64_t row = 0; row < rows; ++row) {  // spare rows repeat the last tile
    const int64_t tile = task.first_tile + (row < task.tiles ? row : task.tiles - 1);
    mix_patch(c, Corner(c, tile), mixed + row * c.channels, plane);
  }
  for (int64_t panel = task.first_panel; panel < task.end_panel; ++panel) {
    for (int place = 0; place < kPlaces; ++place) {
      const float* filters = c.filters + (panel * kPlaces + place) * c.channels * kPanel;
      for (int64_t row = 0; row < rows; row += kRows) {
        multiply(mixed + place * plane + row * c.channels, filters, products + place * product_plane + row * kPanel,
                 c.channels);
      }
    }
    for (int64_t row = 0; row < task.tiles; ++row) {
      write_tile(c, Corner(c, task.first_tile + row), panel, products + row * kPanel, product_plane);
    }
  }
}

}  // namespace fastdetr::winograd
