// One norm, as every kernel sees it, and the arithmetic of its statistics.
//
//   output = activation((input - mean) * factor * scale + shift + residual)
#pragma once

#include <math.h>

#include "common/problem.h"

namespace voxconv {

enum class NormKind { kNone, kRms, kL2, kLayer, kGroup };

// Which statistics a kernel takes. With kNone, any mean and factor are among its operands.
struct Measure {
  NormKind kind;
  int groups;
  bool per_frame;
  float eps;

  VOXCONV_INLINE bool is_per_position() const {
    return kind != NormKind::kNone && kind != NormKind::kGroup;
  }
  VOXCONV_INLINE bool is_centred() const {
    return kind == NormKind::kLayer || kind == NormKind::kGroup;
  }
};

// An operand of which each element serves a box of the input, as after nearest upsampling.
struct Repeated {
  Layout layout;
  int n, c, d, h, w;  // The box's extents.

  VOXCONV_INLINE int64_t line_offset(int sample, int z, int p) const {
    return layout.offset(sample / n, z / d, p / h, 0);
  }
};

struct NormProblem {
  int batch, channels, depth, height, width;
  Layout input, residual, output;
  Repeated mean, factor, scale, shift;
  Measure measure;
  Activation activation;
  float slope;
};

// Null for one that is absent. An absent input is zeros.
struct NormOperands {
  const void* input;
  const void* mean;
  const void* factor;
  const void* scale;
  const void* shift;
  const void* residual;
  void* output;
};

// Joins two sets of values by Chan's rule. A set is its mean, and its sum of squares about that
// mean. Sums of plain squares would cancel wherever the mean is much larger than the spread.
template <class Real>
struct Merger {
  VOXCONV_INLINE Merger(Real count, Real other_count)
      : share(other_count > 0 ? other_count / (count + other_count) : 0), pairs(count * share) {}

  VOXCONV_INLINE void operator()(Real& mean, Real& squares, Real other_mean,
                                 Real other_squares) const {
    const Real distance = other_mean - mean;
    mean += distance * share;
    squares += other_squares + distance * pairs * distance;
  }

  Real share;
  Real pairs;
};

// What normalises `count` values. For a kind that is not centred, `squares` are about zero.
template <class Real>
VOXCONV_INLINE Real norm_factor(const Measure& measure, Real count, Real squares) {
  const Real eps = measure.eps;
  if (measure.kind != NormKind::kL2) {
    return 1 / sqrt(squares / count + eps);
  }
  const Real length = sqrt(squares);
  return 1 / (length < eps ? eps : length);  // Unlike fmax, this keeps a NaN.
}

}  // namespace voxconv
