// Alpha, bias, residual and activation, on whole vectors.
#pragma once

#include "cpu/microkernels/activation.h"

namespace voxconv::cpu {
namespace {

__attribute__((flatten)) void finish(const Problem& problem, const Rows& given, const float* bias,
                                     const Rows& given_residual, const Rows& given_target) {
  const float alpha = problem.alpha;
  const Rows sums = given, residual = given_residual, target = given_target;
  with_activation(problem.activation, problem.slope, [&](auto activate) {
    for (int64_t row = 0; row < sums.count; ++row) {
      for (int64_t column = 0; column < sums.length; column += kLanes) {
        const auto in = [&](const Rows& rows) { return rows.values + row * rows.pitch + column; };
        Vector value = alpha * get(in(sums)) + get(bias + column);
        if (residual.values != nullptr) {
          prefetch(in(residual), residual.ahead);
          value += get(in(residual));
        }
        prefetch(in(target), target.ahead);
        put(in(target), activate(value));
      }
    }
  });
}

}  // namespace
}  // namespace voxconv::cpu
