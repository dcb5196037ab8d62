// Direct convolution of a channels-last input in 16-byte loads, for layers that leave tensor cores
// idle: depthwise ones, small groups, and few channels.
//
// A block takes a slab of output channels, keeps their weights in shared memory, and passes over a
// run of positions. The weight may have any strides. The memory of each input voxel must reach to
// the end of its last vector.
#pragma once

#include <algorithm>

#include "common/padding.h"
#include "cuda/common/epilogue.cuh"

namespace voxconv::cuda::direct_channels_last {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 4;  // Left to itself, ptxas aims for more, and spills.
constexpr int kPasses = 4;  // Positions for each thread, which share the cost of the weights.
constexpr int kMaxDepthwiseVectors = 8;
constexpr int kAnyExtent = 0;

struct Params {
  Problem problem;
  Operands operands;
  Positions positions;
  cutlass::FastDivmod by_slabs;
  cutlass::FastDivmod by_threads_per_position;
  cutlass::FastDivmod by_s, by_r;
};

// The source indices under the filter along one axis. A known extent finds them once.
template <int kExtent>
class Taps {
 public:
  __device__ Taps(const Axis& axis, int output) {
#pragma unroll
    for (int tap = 0; tap < kExtent; ++tap) {
      indices_[tap] = source_index(axis, tap_coordinate(axis, output, tap));
    }
  }
  __device__ int count() const { return kExtent; }
  __device__ int operator[](int tap) const { return indices_[tap]; }

 private:
  int indices_[kExtent];
};

template <>
class Taps<kAnyExtent> {
 public:
  __device__ Taps(const Axis& axis, int output) : axis_(axis), output_(output) {}
  __device__ int count() const { return axis_.filter; }
  __device__ int operator[](int tap) const {
    return source_index(axis_, tap_coordinate(axis_, output_, tap));
  }

 private:
  const Axis& axis_;
  int output_;
};

// Calls visit(tap, vectors) for each voxel under the filter, zero padding aside. With a known
// kExtent, which is both R and S, the two inner loops unroll.
template <class Element, int kExtent, class Visit>
__device__ void for_each_tap(const Params& params, const Position& at, Visit visit) {
  const Problem& problem = params.problem;
  const Taps<kAnyExtent> frames(problem.d, at.z);
  const Taps<kExtent> rows(problem.h, at.p);
  const Taps<kExtent> columns(problem.w, at.q);
#pragma unroll 1
  for (int t = 0; t < frames.count(); ++t) {
    const int d = frames[t];
#pragma unroll
    for (int r = 0; r < rows.count(); ++r) {
#pragma unroll
      for (int s = 0; s < columns.count(); ++s) {
        const Element* voxel =
            find_voxel<Element>(problem, params.operands, at.n, d, rows[r], columns[s]).data;
        if (voxel != nullptr) {
          visit((t * rows.count() + r) * columns.count() + s,
                reinterpret_cast<const Vector<Element>*>(voxel));
        }
      }
    }
  }
}

template <class Element>
__device__ Element read_weight(const Params& params, int k, int c, int tap) {
  int r, s;
  const int t = params.by_r.divmod(r, params.by_s.divmod(s, tap));
  const Layout& layout = params.problem.weight;
  const auto* weight = static_cast<const Element*>(params.operands.weight);
  return weight[layout.offset(k, t, r, s) + c * layout.c];
}

// One filter for each channel. A thread takes one vector of channels.
template <class Element, int kExtent>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    depthwise(const __grid_constant__ Params params) {
  constexpr int kLength = Vector<Element>::kCount;
  extern __shared__ Vector<char> shared_memory[];
  auto* weights = reinterpret_cast<Vector<Element>*>(shared_memory);  // [tap][vector of the slab]
  const Problem& problem = params.problem;
  const int slab_vectors = params.by_threads_per_position.divisor;

  int slab;
  const int tile = params.by_slabs.divmod(slab, blockIdx.x);
  for (int index = threadIdx.x; index < problem.taps() * slab_vectors; index += kThreads) {
    int vector;
    const int tap = params.by_threads_per_position.divmod(vector, index);
    Vector<Element> loaded;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const int k = (slab * slab_vectors + vector) * kLength + i;
      loaded.values[i] = read_weight<Element>(params, min(k, problem.out_channels - 1), 0, tap);
    }
    weights[index] = loaded;
  }
  __syncthreads();

  int vector_in_slab;
  const int row_in_pass = params.by_threads_per_position.divmod(vector_in_slab, threadIdx.x);
  const int pass_rows = kThreads / slab_vectors;
  const int vector = slab * slab_vectors + vector_in_slab;
  if (row_in_pass >= pass_rows || vector * kLength >= problem.out_channels) {
    return;
  }
  const int end = min((tile + 1) * kPasses * pass_rows, params.positions.count());
  for (int row = tile * kPasses * pass_rows + row_in_pass; row < end; row += pass_rows) {
    const Position at = params.positions[row];
    Run sums[kLength / kRunLength] = {};
    for_each_tap<Element, kExtent>(params, at, [&](int tap, const Vector<Element>* voxel) {
      const Vector<Element> values = voxel[vector];
      const Vector<Element> factors = weights[tap * slab_vectors + vector_in_slab];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        float& sum = sums[i / kRunLength].values[i % kRunLength];
        sum = fmaf(values.values[i], factors.values[i], sum);
      }
    });
    const RowOffsets offsets = row_offsets(problem, at);
#pragma unroll
    for (int run = 0; run < kLength / kRunLength; ++run) {
      const int k = vector * kLength + run * kRunLength;
      const int count = min(kRunLength, problem.out_channels - k);
      if (count > 0) {
        finish_run(problem, params.operands, offsets, k, count, sums[run]);
      }
    }
  }
}

// Any other grouping. A slab is one run of one group's filters, and a thread takes all of it.
template <class Element, int kExtent>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    grouped(const __grid_constant__ Params params) {
  constexpr int kLength = Vector<Element>::kCount;
  extern __shared__ Vector<char> shared_memory[];
  auto* weights = reinterpret_cast<Run*>(shared_memory);  // [tap][channel of the group]
  const Problem& problem = params.problem;
  const int channels = problem.group_in_channels();
  const int filters = problem.group_out_channels();

  int slab;
  const int tile = params.by_slabs.divmod(slab, blockIdx.x);
  const int slabs_per_group = ceil_div(filters, kRunLength);
  const int group = slab / slabs_per_group;
  const int k = group * filters + slab % slabs_per_group * kRunLength;
  const int count = min(kRunLength, (group + 1) * filters - k);
  for (int index = threadIdx.x; index < problem.taps() * channels; index += kThreads) {
    Run loaded;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      loaded.values[i] =
          read_weight<Element>(params, k + min(i, count - 1), index % channels, index / channels);
    }
    weights[index] = loaded;
  }
  __syncthreads();

  const int first_channel = group * channels;
  const int end_vector = ceil_div(first_channel + channels, kLength);
  const int end = min((tile + 1) * kPasses * kThreads, params.positions.count());
  for (int row = tile * kPasses * kThreads + threadIdx.x; row < end; row += kThreads) {
    const Position at = params.positions[row];
    Run sums{};
    for_each_tap<Element, kExtent>(params, at, [&](int tap, const Vector<Element>* voxel) {
#pragma unroll 1
      for (int vector = first_channel / kLength; vector < end_vector; ++vector) {
        const Vector<Element> values = voxel[vector];
#pragma unroll
        for (int lane = 0; lane < kLength; ++lane) {
          // Other groups' channels are skipped. Zero weights would let their NaNs through.
          const int c = vector * kLength + lane - first_channel;
          if (c >= 0 && c < channels) {
            const Run factors = weights[tap * channels + c];
#pragma unroll
            for (int i = 0; i < kRunLength; ++i) {
              sums.values[i] = fmaf(values.values[lane], factors.values[i], sums.values[i]);
            }
          }
        }
      }
    });
    finish_run(problem, params.operands, row_offsets(problem, at), k, count, sums);
  }
}

template <class Element, int kExtent>
void launch_unrolled(const Call& call) {
  const Problem& problem = call.problem;
  const Positions positions(problem);
  const auto start = [&](auto kernel, int slabs, int threads_per_position, int vectors_per_tap) {
    const int tile_rows = kThreads / threads_per_position * kPasses;
    const int64_t blocks = int64_t{slabs} * ceil_div(positions.count(), tile_rows);
    launch_kernel(kernel, grid_extent(blocks), kThreads,
                  problem.taps() * vectors_per_tap * kVectorBytes, call.stream,
                  Params{problem, call.operands, positions, slabs, threads_per_position,
                         problem.w.filter, problem.h.filter});
  };

  if (problem.groups == problem.in_channels && problem.groups == problem.out_channels) {
    const int vectors = ceil_div(problem.in_channels, Vector<Element>::kCount);
    const int slab_vectors = std::min(vectors, kMaxDepthwiseVectors);
    start(depthwise<Element, kExtent>, ceil_div(vectors, slab_vectors), slab_vectors, slab_vectors);
  } else {
    const int slabs = problem.groups * ceil_div(problem.group_out_channels(), kRunLength);
    start(grouped<Element, kExtent>, slabs, 1, problem.group_in_channels());
  }
}

inline void launch(const Call& call) {
  require_vector_input(call);
  const Problem& problem = call.problem;
  const int extent = problem.h.filter == problem.w.filter ? problem.w.filter : kAnyExtent;
  with_element_type(problem.input.dtype, [&](auto type) {
    using Element = decltype(type);
    if (extent == 1) {
      launch_unrolled<Element, 1>(call);
    } else if (extent == 3) {
      launch_unrolled<Element, 3>(call);
    } else {
      launch_unrolled<Element, kAnyExtent>(call);
    }
  });
}

}  // namespace voxconv::cuda::direct_channels_last
