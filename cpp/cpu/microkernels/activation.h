// The activations, on whole vectors.
#pragma once

#include "cpu/microkernels/vector.h"

namespace voxconv::cpu {
namespace {

template <int kCount>
inline Vector polynomial(Vector x, const float (&rising)[kCount]) {
  Vector sum = splat(rising[kCount - 1]);
  for (int power = kCount - 2; power >= 0; --power) {
    sum = sum * x + rising[power];
  }
  return sum;
}

inline Vector magnitude(Vector x) {
  return Vector(Integers(x) & 0x7fffffff);
}

// exp(-x) for x of 0 or more, as 2^n exp(r). It is 0 where it would be subnormal, and for a NaN.
inline Vector exp_of_minus(Vector x) {
  constexpr float kLimit = 87.0f;
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2Head = 0.693359375f;  // Short enough that n times it is exact.
  constexpr float kLn2Tail = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // Adding this leaves an integer in the lowest bits.
  // A least-squares fit on |r| <= ln(2) / 2, good to 1e-8.
  constexpr float kExp[] = {
      1, 1, 0.5f, 0.166665763f, 0.0416664667f, 0.00836317986f, 0.00139336509f};

  const Integers in_range = x < kLimit;
  x = in_range ? x : Vector{};
  const Vector rounded = kRounder - x * kLog2E;
  const Vector n = rounded - kRounder;
  const Vector r = (-x - n * kLn2Head) - n * kLn2Tail;
  const Integers exponent = Integers(rounded) - Integers(splat(kRounder));
  return in_range ? polynomial(r, kExp) * Vector((exponent + 127) << 23) : Vector{};
}

inline Vector sigmoid(Vector x) {
  const Vector small = exp_of_minus(magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// The probability that a unit normal lies below x.
inline Vector normal_below(Vector x) {
  constexpr float kSqrtEighth = 0.353553391f;
  // erfc(z) / (t exp(-z^2)) for t = 1 / (1 + z / 2): a least-squares fit for z <= 10, good to 7e-8.
  constexpr float kErfc[] = {0.282082349f,  0.282453835f,   0.242479384f,
                             0.205360427f,  -0.0333990194f, 0.288515151f,
                             -0.496829569f, 0.289446086f,   -0.0601087064f};
  const Vector t = 1 / (1 + kSqrtEighth * magnitude(x));
  const Vector tail = 0.5f * t * polynomial(t, kErfc) * exp_of_minus(0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

// Calls body(f), where f computes the activation. Every one of them keeps a NaN.
template <class Body>
inline void with_activation(Activation activation, float slope, Body body) {
  constexpr float kSqrtEightOverPi = 1.59576912f;
  constexpr float kCubicTerm = 0.044715f;
  switch (activation) {
    case Activation::kNone:
      return body([](Vector x) { return x; });
    case Activation::kRelu:
      return body([](Vector x) { return x < 0 ? Vector{} : x; });
    case Activation::kLeakyRelu:
      return body([slope](Vector x) { return x < 0 ? x * slope : x; });
    case Activation::kSilu:
      return body([](Vector x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return body([](Vector x) { return x * normal_below(x); });
    case Activation::kGeluTanh:
      return body(
          [](Vector x) { return x * sigmoid(kSqrtEightOverPi * (x + kCubicTerm * x * x * x)); });
  }
}

}  // namespace
}  // namespace voxconv::cpu
