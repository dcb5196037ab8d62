// Makes ordinary, packed, channels-last filters of a weight that is transposed within its groups,
// or whose taps are to be summed because they meet copies of one upsampled voxel.
//
// The problem's output is those filters: N counts them, and Z, P and Q their taps.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/common/positions.cuh"

namespace voxconv::cuda::fold {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  Operands operands;
  Positions taps;  // Of all the filters.
};

template <class Element>
__global__ void __launch_bounds__(kThreads) sum_taps(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / problem.out_channels;
  if (row >= params.taps.count()) {
    return;
  }
  const Position at = params.taps[static_cast<int>(row)];
  const int group_filters = problem.batch / problem.groups;
  const Element* weights = static_cast<const Element*>(params.operands.weight) +
                           at.n / group_filters * problem.weight_group +
                           index % problem.out_channels * problem.weight.c;
  float sum = 0.0f;
  for (int t = problem.d.fold.first(at.z); t < problem.d.fold.end(at.z); ++t) {
    for (int r = problem.h.fold.first(at.p); r < problem.h.fold.end(at.p); ++r) {
      for (int s = problem.w.fold.first(at.q); s < problem.w.fold.end(at.q); ++s) {
        sum += static_cast<float>(weights[problem.weight.offset(at.n % group_filters, t, r, s)]);
      }
    }
  }
  static_cast<Element*>(params.operands.output)[index] = static_cast<Element>(sum);
}

inline void launch(const Call& call) {
  const Positions taps(call.problem);
  const int64_t weights = int64_t{taps.count()} * call.problem.out_channels;
  with_element_type(call.problem.weight.dtype, [&](auto type) {
    launch_kernel(sum_taps<decltype(type)>, grid_extent(ceil_div<int64_t>(weights, kThreads)),
                  kThreads, 0, call.stream, Params{call.problem, call.operands, taps});
  });
}

}  // namespace voxconv::cuda::fold
