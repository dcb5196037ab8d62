// How large values are. As integers, magnitudes keep their order, with infinity and NaN on top.
#pragma once

#include "cpu/microkernels/vector.h"

namespace voxconv::cpu {
namespace {

constexpr int32_t kNoSign = 0x7fffffff, kInfinity = 0x7f800000;

inline Integers larger(Integers a, Integers b) {
  return a > b ? a : b;
}

inline Integers magnitudes_of(Vector values) {
  return Integers(values) & kNoSign;
}

// The larger of each pair of neighbours: those of `a`, and then those of `b`.
inline Integers larger_of_pairs(Integers a, Integers b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return larger(__builtin_shufflevector(a, b, (2 * kLane)...),
                  __builtin_shufflevector(a, b, (2 * kLane + 1)...));
  }(std::make_integer_sequence<int, kLanes>{});
}

// Folds the vectors that read(first), read(first + 1) and so on give, until each has 1 / kCount of
// the lanes.
template <int kCount, class Read>
inline Integers folded(int64_t first, Read read) {
  if constexpr (kCount == 1) {
    return read(first);
  } else {
    const Integers low = folded<kCount / 2>(first, read);
    return larger_of_pairs(low, folded<kCount / 2>(first + kCount / 2, read));
  }
}

inline int32_t largest_lane(Integers values) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    values = larger_of_pairs(values, values);
  }
  return values[0];
}

bool all_finite(const float* values, int64_t count) {
  Integers largest{};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = larger(largest, magnitudes_of(get(values + i)));
  }
  return largest_lane(largest) < kInfinity;
}

__attribute__((flatten)) void find_magnitudes(const Rows& given, bool accumulate,
                                              int32_t* magnitudes) {
  const Rows rows = given;
  const auto store = [&](int64_t first, Integers values) {
    put(magnitudes + first, accumulate ? larger(values, get(magnitudes + first)) : values);
  };
  const auto of_row = [&](int64_t row) {
    const float* values = rows.values + row * rows.pitch;
    if (rows.length < kLanes) {
      return magnitudes_of(get_first(values, rows.length));
    }
    Integers largest = magnitudes_of(get(values + rows.length - kLanes));
    for (int64_t i = 0; i < rows.length - kLanes; i += kLanes) {
      largest = larger(largest, magnitudes_of(get(values + i)));
    }
    return largest;
  };
  // Rows of up to two whole vectors, and those of which several fill one, need no loop.
  int64_t first = 0;
  if (rows.pitch == rows.length && rows.length <= 2 * kLanes &&
      (rows.length & (rows.length - 1)) == 0) {
    constexpr int kMaxBits = __builtin_ctz(2 * kLanes);
    with_constant<kMaxBits + 1>(__builtin_ctz(rows.length) + 1, [&](auto bits) {
      constexpr int kLength = 1 << (bits - 1), kParts = kLength > kLanes ? 2 : 1;
      for (; first + kLanes <= rows.count; first += kLanes) {
        const float* values = rows.values + first * kLength;
        store(first, folded<kLength / kParts>(0, [&](int64_t i) {
                const float* own = values + i * kParts * kLanes;
                return larger(magnitudes_of(get(own)),
                              magnitudes_of(get(own + (kParts - 1) * kLanes)));
              }));
      }
    });
  }
  for (; first < rows.count; first += kLanes) {
    Integers each[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      each[i] = first + i < rows.count ? of_row(first + i) : Integers{};
    }
    store(first, folded<kLanes>(0, [&](int64_t i) { return each[i]; }));
  }
}

Spread find_spread(const int32_t* magnitudes, int64_t count) {
  // Negated within 31 bits, the least that is not zero becomes the largest.
  Integers largest{}, negated{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Integers values = get(magnitudes + i);
    largest = larger(largest, values);
    negated = larger(negated, -values & kNoSign);
  }
  return {-largest_lane(negated) & kNoSign, largest_lane(largest)};
}

}  // namespace
}  // namespace voxconv::cpu
