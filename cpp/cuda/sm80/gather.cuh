// Copies an operand with any strides into the packed, channels-last form that the vector kernels
// read, applying the upsampling, the history and the padding on the way.
//
// Row (n, z, p, q) of the output holds the C channels under each tap of the problem's filter, one
// tap after another, and then zeros up to K. A 1x1x1 filter makes that a change of memory order;
// a larger one is im2col, which turns a patch embedding into a GEMM.
#pragma once

#include "common/padding.h"
#include "cuda/common/elements.cuh"
#include "cuda/common/positions.cuh"

namespace voxconv::cuda::gather {

// A thread moves one vector. A block's tile is up to 8 vectors wide, and as tall as that allows.
constexpr int kThreads = 256;
constexpr int kMaxTileWidth = 8;

struct Params {
  Problem problem;
  Operands operands;
  Positions positions;
  int row_vectors;
  cutlass::FastDivmod by_tile_width, by_tile_height, by_column_tiles;
  cutlass::FastDivmod by_channels, by_s, by_r;
};

template <class Bits>
__device__ Voxel<Bits> voxel_under_tap(const Params& params, const Position& at, int tap) {
  const Problem& problem = params.problem;
  int r, s;
  const int t = params.by_r.divmod(r, params.by_s.divmod(s, tap));
  if (t >= problem.d.filter) {
    return {nullptr, 0};
  }
  return find_expanded_voxel<Bits>(problem, params.operands, at.n,
                                   source_index(problem.d, tap_coordinate(problem.d, at.z, t)),
                                   source_index(problem.h, tap_coordinate(problem.h, at.p, r)),
                                   source_index(problem.w, tap_coordinate(problem.w, at.q, s)));
}

template <class Bits>
__device__ Vector<Bits> read_vector(const Params& params, int row, int vector_in_row) {
  const Position at = params.positions[row];
  int channel;
  int tap = params.by_channels.divmod(channel, vector_in_row * Vector<Bits>::kCount);
  Voxel<Bits> voxel = voxel_under_tap<Bits>(params, at, tap);

  Vector<Bits> vector;
#pragma unroll
  for (Bits& value : vector.values) {
    if (channel == params.problem.in_channels) {
      channel = 0;
      voxel = voxel_under_tap<Bits>(params, at, ++tap);
    }
    value = voxel.data == nullptr ? 0 : voxel.data[channel * voxel.channel_stride];
    ++channel;
  }
  return vector;
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) copy_tile(const __grid_constant__ Params params) {
  __shared__ Vector<Bits> tile[2 * kThreads];
  const int width = params.by_tile_width.divisor;
  const int pitch = width | 1;  // Odd, so that a column of the tile spreads over the banks.

  int column_tile;
  const int row_tile = params.by_column_tiles.divmod(column_tile, blockIdx.x);
  const int first_row = row_tile * params.by_tile_height.divisor;
  const int first_vector = column_tile * width;
  const auto inside = [&](int y, int x) {
    return first_row + y < params.positions.count() && first_vector + x < params.row_vectors;
  };

  // Threads read along the source's fastest axis, and write along the rows.
  int write_x;
  const int write_y = params.by_tile_width.divmod(write_x, threadIdx.x);
  int read_x = write_x;
  int read_y = write_y;
  if (params.problem.input.c != 1) {
    read_x = params.by_tile_height.divmod(read_y, threadIdx.x);
  }

  if (inside(read_y, read_x)) {
    tile[read_y * pitch + read_x] =
        read_vector<Bits>(params, first_row + read_y, first_vector + read_x);
  }
  __syncthreads();
  if (inside(write_y, write_x)) {
    auto* rows = static_cast<Vector<Bits>*>(params.operands.output);
    rows[int64_t{first_row + write_y} * params.row_vectors + first_vector + write_x] =
        tile[write_y * pitch + write_x];
  }
}

inline void launch(const Call& call) {
  const Problem& problem = call.problem;
  const int element_bytes = size_of(problem.input.dtype);
  const int vector_length = kVectorBytes / element_bytes;
  require(problem.out_channels % vector_length == 0 &&
              is_vector_aligned(call.operands.output, problem.output),
          "output rows made of aligned 16-byte vectors");

  const Positions positions(problem);
  const int row_vectors = problem.out_channels / vector_length;
  int width = 1;
  while (width < row_vectors && width < kMaxTileWidth) {
    width *= 2;
  }
  const int height = kThreads / width;
  const int column_tiles = ceil_div(row_vectors, width);
  const int64_t tiles = int64_t{column_tiles} * ceil_div(positions.count(), height);
  launch_kernel(element_bytes == 2 ? copy_tile<uint16_t> : copy_tile<uint32_t>, grid_extent(tiles),
                kThreads, 0, call.stream,
                Params{problem, call.operands, positions, row_vectors, width, height, column_tiles,
                       problem.in_channels, problem.w.filter, problem.h.filter});
}

}  // namespace voxconv::cuda::gather
