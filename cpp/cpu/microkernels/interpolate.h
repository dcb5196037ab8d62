// The inner loop of trilinear doubling.
#pragma once

#include "cpu/microkernels/normalize.h"

namespace voxconv::cpu {
namespace {

__attribute__((flatten)) void interpolate(const Doubling& given) {
  const Doubling how = given;
  const int64_t last = how.lines[0].count - 1;
  for_each_vector(0, how.target.length, [&](int64_t i, auto access) {
    const auto blend = [&](int64_t row) {
      Vector sum{};
      unrolled<4>([&](auto k) {
        sum += how.weights[k] * access.read(how.lines[k].values + row * how.lines[k].pitch + i);
      });
      return sum;
    };
    const auto write = [&](int64_t row, Vector value) {
      if (how.residual.values != nullptr) {
        const float* residual = how.residual.values + row * how.residual.pitch + i;
        prefetch(residual, how.residual.ahead);
        value += access.read(residual);
      }
      access.write(how.target.values + row * how.target.pitch + i, value);
    };
    Vector before = blend(how.first > 0 ? how.first - 1 : 0), own = blend(how.first);
    for (int64_t row = 0; row < how.target.count; row += 2) {
      const int64_t next = how.first + row / 2 + 1;
      const Vector after = blend(next < last ? next : last);
      write(row, 0.25f * before + 0.75f * own);
      write(row + 1, 0.75f * own + 0.25f * after);
      before = own;
      own = after;
    }
  });
}

}  // namespace
}  // namespace voxconv::cpu
