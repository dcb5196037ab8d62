// For filters that would fill only a part of one vector. Lane kFold * k + c has filter k and the
// c-th of kFold neighbouring channels, whose inputs are broadcast together.
#pragma once

#include "cpu/microkernels/vector.h"

namespace voxconv::cpu {
namespace {

// The first half of each one's lanes, in turns of kRun.
template <int kRun>
inline Vector interleaved(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(
        a, b, (kLane / (2 * kRun) * kRun + kLane % kRun + kLane / kRun % 2 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// The sums of neighbouring lanes, and then zeros.
inline Vector pair_sums(Vector values) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(values, Vector{}, (2 * kLane)...) +
           __builtin_shufflevector(values, Vector{}, (2 * kLane + 1)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// kFold floats, over and over. GCC would load them into a narrow register, and shuffle that.
template <int kFold>
inline Vector repeated(const float* address) {
#if defined(__AVX512F__)
  if constexpr (kFold == kQuad) {
    return Vector(_mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(address)));
  }
#elif defined(__AVX2__)
  if constexpr (kFold == kQuad) {
    return Vector(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(address)));
  }
#endif
  if constexpr (kFold == 1) {
    return splat(*address);
  } else if constexpr (kFold == 2) {
    using Pairs = VectorType<uint64_t, kLanes / 2>::Type;
    uint64_t pair;
    __builtin_memcpy(&pair, address, sizeof(pair));
    return Vector(Pairs{} + pair);
  } else {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Vector{address[kLane % kFold]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }
}

// From kFold rows of a panel.
template <int kFold>
inline Vector folded_weights(const float* rows) {
  if constexpr (kFold == 1) {
    return get(rows);
  } else {
    constexpr int kHalf = kFold / 2;
    return interleaved<kHalf>(folded_weights<kHalf>(rows),
                              folded_weights<kHalf>(rows + kHalf * kLanes));
  }
}

template <int kFold>
inline Vector unfolded_sums(Vector sums) {
  if constexpr (kFold == 1) {
    return sums;
  } else {
    return unfolded_sums<kFold / 2>(pair_sums(sums));
  }
}

}  // namespace
}  // namespace voxconv::cpu
