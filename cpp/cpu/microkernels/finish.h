// Alpha, bias, residual and activation, on whole vectors.
#pragma once

#include "cpu/microkernels/activation.h"

namespace voxconv::cpu {
namespace {

__attribute__((flatten)) void finish(const Problem& problem, const Block& block, float* sums,
                                     const float* bias, const float* residual) {
  const float alpha = problem.alpha;
  const int64_t rows = block.rows, columns = block.columns, pitch = block.pitch;
  with_activation(problem.activation, problem.slope, [&](auto activate) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int64_t index = row * pitch + column;
        Vector value = alpha * get(sums + index) + get(bias + column);
        if (residual != nullptr) {
          value += get(residual + index);
        }
        put(sums + index, activate(value));
      }
    }
  });
}

// `count` is whole vectors.
bool all_finite(const float* values, int64_t count) {
  Integers largest{};  // As integers, infinity and NaN lie above all that is finite.
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto bits = Integers(magnitude(get(values + i)));
    largest = bits > largest ? bits : largest;
  }
  return sum_of_lanes(Vector(largest) * 0.0f) == 0;
}

}  // namespace
}  // namespace voxconv::cpu
