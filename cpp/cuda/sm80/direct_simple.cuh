// The convolution as it is defined: one thread for each output, with any strides, groups and
// dilation, and no workspace. It is the kernel that can always run.
#pragma once

#include <algorithm>

#include "common/padding.h"
#include "cuda/common/epilogue.cuh"

namespace voxconv::cuda::direct_simple {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  Operands operands;
  int64_t outputs;
};

// Removes the fastest coordinate from `index`, and returns it.
__device__ inline int peel(int64_t& index, int extent) {
  const int coordinate = static_cast<int>(index % extent);
  index /= extent;
  return coordinate;
}

template <class Element>
__device__ float sum_products(const Problem& problem, const Operands& operands, const Position& at,
                              int k) {
  const int channels = problem.group_in_channels();
  const int first_channel = k / problem.group_out_channels() * channels;
  float sum = 0.0f;
  for (int t = 0; t < problem.d.filter; ++t) {
    const int d = source_index(problem.d, tap_coordinate(problem.d, at.z, t));
    for (int r = 0; r < problem.h.filter; ++r) {
      const int h = source_index(problem.h, tap_coordinate(problem.h, at.p, r));
      for (int s = 0; s < problem.w.filter; ++s) {
        const int w = source_index(problem.w, tap_coordinate(problem.w, at.q, s));
        const Voxel<Element> voxel = find_expanded_voxel<Element>(problem, operands, at.n, d, h, w);
        if (voxel.data == nullptr) {
          continue;
        }
        const Element* weights =
            static_cast<const Element*>(operands.weight) + problem.weight.offset(k, t, r, s);
        for (int c = 0; c < channels; ++c) {
          const float value = voxel.data[(first_channel + c) * voxel.channel_stride];
          sum = fmaf(value, weights[c * problem.weight.c], sum);
        }
      }
    }
  }
  return sum;
}

template <class Element>
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const bool channels_last = problem.output.c == 1;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < params.outputs;
       index += threads) {
    // Outputs are numbered in the order that they lie in memory.
    int64_t rest = index;
    int k = channels_last ? peel(rest, problem.out_channels) : 0;
    Position at;
    at.q = peel(rest, problem.w.output);
    at.p = peel(rest, problem.h.output);
    at.z = peel(rest, problem.d.output);
    k = channels_last ? k : peel(rest, problem.out_channels);
    at.n = static_cast<int>(rest);

    const Run sum{{sum_products<Element>(problem, params.operands, at, k)}};
    finish_run(problem, params.operands, row_offsets(problem, at), k, 1, sum);
  }
}

inline void launch(const Call& call) {
  const int64_t outputs = call.problem.positions() * call.problem.out_channels;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(outputs, kThreads), INT_MAX);
  with_element_type(call.problem.input.dtype, [&](auto type) {
    launch_kernel(convolve<decltype(type)>, grid_extent(blocks), kThreads, 0, call.stream,
                  Params{call.problem, call.operands, outputs});
  });
}

}  // namespace voxconv::cuda::direct_simple
