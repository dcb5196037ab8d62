// Applies one of Winograd's matrices, whose zeros and ones the compiler folds away.
#pragma once

#include "cpu/microkernels/vector.h"

namespace voxconv::cpu {
namespace {

template <int kAlgorithm, Matrix Winograd::* kWhich>
struct Transformer {
  static constexpr const Matrix& kMatrix = kWinograd[kAlgorithm].*kWhich;

  // Calls write(i, row i of the matrix times the values that read(j) gives).
  template <class Read, class Write>
  static void times(Read read, Write write) {
    using Value = decltype(read(0));
    Value values[kMatrix.columns];
    unrolled<kMatrix.columns>([&](auto j) { values[j] = read(j); });
    unrolled<kMatrix.rows>([&](auto i) {
      auto sum = -Value{};  // Only a negative zero can be added for free.
      unrolled<kMatrix.columns>([&](auto j) {
        constexpr float kFactor = kMatrix.at[decltype(i)::value][j];
        if constexpr (kFactor != 0) {
          sum += kFactor * values[j];
        }
      });
      write(i, sum);
    });
  }

  template <int kCount, bool kAccumulate>
  static void apply_once(const float* source, int64_t column_step, float* target,
                         int64_t row_step) {
    const auto read = [&](int j) { return get<kCount>(source + j * column_step); };
    times(read, [&](int i, Floats<kCount> sum) {
      float* address = target + i * row_step;
      put<kCount>(address, kAccumulate ? get<kCount>(address) + sum : sum);
    });
  }

  template <int kCount, bool kAccumulate>
  __attribute__((flatten)) static void apply_all(const Transform job) {
    for (int64_t outer = 0; outer < job.outer.count; ++outer) {
      const float* sources = job.source + outer * job.outer.source_step;
      float* targets = job.target + outer * job.outer.target_step;
      for (int64_t inner = 0; inner < job.inner.count; ++inner) {
        const float* source = sources + inner * job.inner.source_step;
        float* target = targets + inner * job.inner.target_step;
        for_each_run<kCount>(job.floats, [&](int64_t i) {
          apply_once<kCount, kAccumulate>(source + i, job.column_step, target + i, job.row_step);
        });
      }
    }
  }

  static void apply(const Transform& job) {
    if (job.accumulate) {
      apply_all<kLanes, true>(job);
    } else if (job.floats >= kLanes) {
      apply_all<kLanes, false>(job);
    } else if (job.floats >= 4) {
      apply_all<4, false>(job);
    } else {
      apply_all<1, false>(job);
    }
  }
};

template <int kAlgorithm>
constexpr InstructionSet::Transforms kTransforms = {
    Transformer<kAlgorithm, &Winograd::input>::apply,
    Transformer<kAlgorithm, &Winograd::weight>::apply,
    Transformer<kAlgorithm, &Winograd::output>::apply,
};

}  // namespace
}  // namespace voxconv::cpu
