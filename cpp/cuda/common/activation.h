// The activations, in float32.
#pragma once

#include <math.h>

#include "common/problem.h"

namespace voxconv {

// Replaces each of `count` values by its activation. Every one of them keeps a NaN.
VOXCONV_INLINE void activate(Activation activation, float slope, float* values, int count) {
  constexpr float kSqrtHalf = 0.70710678f;
  constexpr float kSqrtTwoOverPi = 0.79788456f;
  constexpr float kCubicTerm = 0.044715f;

  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      for (int i = 0; i < count; ++i) {
        values[i] = values[i] < 0.0f ? 0.0f : values[i];
      }
      break;
    case Activation::kLeakyRelu:
      for (int i = 0; i < count; ++i) {
        values[i] *= values[i] < 0.0f ? slope : 1.0f;
      }
      break;
    case Activation::kSilu:
      for (int i = 0; i < count; ++i) {
        values[i] /= 1.0f + expf(-values[i]);
      }
      break;
    case Activation::kGelu:
      for (int i = 0; i < count; ++i) {
        values[i] *= 0.5f * (1.0f + erff(values[i] * kSqrtHalf));
      }
      break;
    case Activation::kGeluTanh:
      for (int i = 0; i < count; ++i) {
        const float x = values[i];
        values[i] *= 0.5f * (1.0f + tanhf(kSqrtTwoOverPi * (x + kCubicTerm * x * x * x)));
      }
      break;
  }
}

}  // namespace voxconv
