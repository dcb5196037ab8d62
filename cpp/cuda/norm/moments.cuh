// Means and centred sums of squares, merged in an order that follows from the shapes alone.
#pragma once

#include "cuda/norm/tile.cuh"

namespace voxconv::cuda::norm {

// Of several sets of values, all of one size.
template <int kSets>
struct Moments {
  float count;
  float mean[kSets];
  float squares[kSets];

  // Of the first `size` of value(set, i). Without `centred`, each mean is zero.
  template <class Value>
  static __device__ Moments of(int size, bool centred, Value value) {
    Moments moments{static_cast<float>(size)};
    const float share = 1.0f / max(size, 1);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      // Distances from the first value are small, and zero if all are equal.
      float distances = 0.0f;
#pragma unroll
      for (int i = 1; i < kSets; ++i) {
        distances += i < size ? value(set, i) - value(set, 0) : 0.0f;
      }
      moments.mean[set] = centred ? value(set, 0) + distances * share : 0.0f;
#pragma unroll
      for (int i = 0; i < kSets; ++i) {
        const float distance = i < size ? value(set, i) - moments.mean[set] : 0.0f;
        moments.squares[set] += distance * distance;
      }
    }
    return moments;
  }

  __device__ void merge(const Moments& other) {
    const Merger<float> merger(count, other.count);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      merger(mean[set], squares[set], other.mean[set], other.squares[set]);
    }
    count += other.count;
  }

  __device__ Moments from_lane(int lane) const {
    Moments other{__shfl_sync(kAllLanes, count, lane)};
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      other.mean[set] = __shfl_sync(kAllLanes, mean[set], lane);
      other.squares[set] = __shfl_sync(kAllLanes, squares[set], lane);
    }
    return other;
  }

  // Merges those of the lanes whose numbers differ in the bits from `first_bit` up to `end_bit`.
  __device__ void merge_lanes(int first_bit, int end_bit) {
#pragma unroll 1
    for (int bit = first_bit; bit < end_bit; bit *= 2) {
      merge(from_lane(threadIdx.x % kWarpSize ^ bit));
    }
  }
};

}  // namespace voxconv::cuda::norm
