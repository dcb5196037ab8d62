// The second half of split-K: adds the slices' partial sums in a fixed order, then runs the
// epilogue. The input is (slices, positions, K rounded up to whole runs), in float32.
#pragma once

#include "cuda/common/epilogue.cuh"

namespace voxconv::cuda::reduce {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  Operands operands;
  Positions positions;
  cutlass::FastDivmod by_runs_per_row;
  int runs;
  int slices;
};

__global__ void __launch_bounds__(kThreads) add_slices(const __grid_constant__ Params params) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= params.runs) {
    return;
  }
  int run_in_row;
  const int row = params.by_runs_per_row.divmod(run_in_row, index);
  const int k = run_in_row * kRunLength;

  Run total{};
  for (int64_t slice = 0; slice < params.slices; ++slice) {
    const Run part = static_cast<const Run*>(params.operands.input)[slice * params.runs + index];
    accumulate(total, part);
  }
  const Problem& problem = params.problem;
  finish_run(problem, params.operands, row_offsets(problem, params.positions[row]), k,
             min(kRunLength, problem.out_channels - k), total);
}

inline void launch(const Call& call) {
  const Positions positions(call.problem);
  const int runs_per_row = ceil_div(call.problem.out_channels, kRunLength);
  require(positions.count() <= (1 << 30) / runs_per_row, "at most 2^32 partial sums in a slice");
  const int runs = positions.count() * runs_per_row;
  launch_kernel(add_slices, ceil_div(runs, kThreads), kThreads, 0, call.stream,
                Params{call.problem, call.operands, positions, runs_per_row, runs, call.splits});
}

}  // namespace voxconv::cuda::reduce
