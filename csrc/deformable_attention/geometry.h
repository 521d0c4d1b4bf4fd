// From a point's location, or its offset and reference, to the pixels that it reads.
#pragma once

#include "common/floats.h"
#include "deformable_attention/problem.h"

namespace fastdetr::deformable {
namespace {

constexpr int kOffMap = -1;

// A position along one axis in pixels, from the map's edge, and its slope in the location or offset.
struct Position {
  Floats pixels, slope;
};

// `given` is a location, or an offset from `reference`. `axis` is 0 for x and 1 for y.
FASTDETR_INLINE Position position_of(const Problem& problem, Floats given, const Floats* reference, int point,
                                     int axis, float side) {
  if (problem.reference_size == 0) return {given * side, splat(side)};
  if (problem.reference_size == 2) return {reference[axis] * side + given, splat(1)};
  const Floats step = reference[2 + axis] * problem.point_scales[point];
  return {(reference[axis] + given * step) * side, step * side};
}

// The two pixels around a position along one axis.
struct Neighbours {
  Ints first;
  Ints on_map[2];
  Floats share[2];  // NaN, if the position is not finite

  FASTDETR_INLINE Neighbours(Floats position, int side, bool discrete) {
    const Floats nan_unless_finite = position * 0;  // position - position could become an inexact FMA
    if (discrete) {
      first = floor_to_int(clamp(position + 0.5f, 0, side - 1));
      on_map[0] = nan_unless_finite == 0;
      on_map[1] = Ints{};
      share[0] = 1 + nan_unless_finite;
      share[1] = Floats{};
      return;
    }
    const Floats centre = clamp(position - 0.5f, -2, side);  // beyond these, both pixels are off the map anyway
    first = floor_to_int(centre);
    on_map[0] = (first >= 0) & (first < side);
    on_map[1] = (first >= -1) & (first < side - 1);
    share[1] = centre - __builtin_convertvector(first, Floats) + nan_unless_finite;
    share[0] = 1 - share[1];
  }
};

// One point of each query in a block. Corners are top left, top right, bottom left and bottom right.
struct Sample {
  Position x, y;
  Neighbours columns, rows;
  Ints pixel[4];  // counted through the levels, or kOffMap
  Floats share[4];

  FASTDETR_INLINE Sample(const Problem& problem, const Level& level, int start, int point, const Floats* given,
                         const Floats* reference)
      : x(position_of(problem, given[0], reference, point, 0, level.width)),
        y(position_of(problem, given[1], reference, point, 1, level.height)),
        columns(x.pixels, level.width, problem.discrete),
        rows(y.pixels, level.height, problem.discrete) {
    const Ints top_left = start + rows.first * level.width + columns.first;
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      const int down = corner / 2, right = corner % 2;
      const Ints on_map = rows.on_map[down] & columns.on_map[right];
      pixel[corner] = on_map ? top_left + (down * level.width + right) : Ints{} + kOffMap;
      share[corner] = rows.share[down] * columns.share[right];
    }
  }
};

}  // namespace
}  // namespace fastdetr::deformable
