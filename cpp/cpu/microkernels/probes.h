// The two roofs of a roofline: arithmetic with no memory, and memory with almost no arithmetic.
#pragma once

#include "cpu/microkernels/multiply.h"

namespace voxconv::cpu {
namespace {

__attribute__((flatten)) float spin(int64_t multiply_adds) {
  Vector sums[kTile.accumulators];
  unrolled<kTile.accumulators>(
      [&](auto i) { sums[i] = splat(static_cast<float>(multiply_adds + i)); });
  for (int64_t done = 0; done < multiply_adds; done += kTile.accumulators * kLanes) {
    unrolled<kTile.accumulators>([&](auto i) { sums[i] = sums[i] * 0.75f + 1.0f; });
  }
  Vector total{};
  unrolled<kTile.accumulators>([&](auto i) { total += sums[i]; });
  return sum_of_lanes(total);
}

// Several streams at once keep more of memory's banks busy than one does.
__attribute__((flatten)) float read(const float* values, int64_t count) {
  constexpr int kStreams = 4;
  const int64_t length = count / kStreams;
  Vector sums[kStreams] = {};
  for (int64_t i = 0; i + kLanes <= length; i += kLanes) {
    unrolled<kStreams>([&](auto stream) { sums[stream] += get(values + stream * length + i); });
  }
  return sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

}  // namespace
}  // namespace voxconv::cpu
