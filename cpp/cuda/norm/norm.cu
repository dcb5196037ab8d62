// The one pass that normalises, scales, shifts, adds a residual, activates and rounds.
//
// It is also the copy that joins channels or changes the memory order: its output may be any slice.
// A thread keeps one tile's positions, and goes through the block's channels.
#include "cuda/common/activation.h"
#include "cuda/norm/moments.cuh"

namespace voxconv::cuda::norm {
namespace {

// What is the same at all of a block's positions is read once, for so many channels at a time.
struct Table {
  static constexpr int kChannels = kThreads;

  float mean[kChannels];
  float gain[kChannels];  // The factor times the scale.
  float shift[kChannels];
};

VOXCONV_INLINE bool varies_in_frame(const Repeated& operand) {
  return (operand.layout.h | operand.layout.w) != 0;
}

VOXCONV_INLINE bool is_tabled(const NormProblem& problem) {
  return !varies_in_frame(problem.scale) && !varies_in_frame(problem.shift);
}

__device__ float value_at(const void* data, const Layout& layout, int64_t offset) {
  float value;
  with_element_type(layout.dtype,
                    [&](auto type) { value = static_cast<const decltype(type)*>(data)[offset]; });
  return value;
}

template <class Element>
__device__ void fill_table(const Call& call, const Walk<Element>& walk, int channel, Table& table) {
  const NormProblem& problem = call.problem;
  const NormOperands& operands = call.operands;
  const auto read = [&](const void* data, const Repeated& operand, float otherwise) {
    const int64_t offset =
        operand.line_offset(walk.sample, walk.frame, 0) + channel / operand.c * operand.layout.c;
    return data == nullptr ? otherwise : value_at(data, operand.layout, offset);
  };
  const bool tabled = is_tabled(problem);
  table.mean[threadIdx.x] = read(operands.mean, problem.mean, 0.0f);
  table.gain[threadIdx.x] = read(operands.factor, problem.factor, 1.0f) *
                            read(tabled ? operands.scale : nullptr, problem.scale, 1.0f);
  table.shift[threadIdx.x] = read(tabled ? operands.shift : nullptr, problem.shift, 0.0f);
}

// Calls combine(value, the operand's element there), for an operand that varies with the position.
template <class Element, class Combine>
__device__ void combine_repeated(Tile<Element>& tile, const void* data, const Repeated& operand,
                                 const Corner& at, Combine combine) {
  constexpr int kSide = Tile<Element>::kSide;
  if (data == nullptr || at.positions == 0 || at.channels == 0) {
    return;
  }
  const Layout& layout = operand.layout;
  const int64_t line = operand.line_offset(at.n, at.d, at.h);
  int channels[kSide];
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    channels[c] = (at.c + min(c, at.channels - 1)) / operand.c;
  }
  float elements[kSide];
  int held = -1;  // The position of `elements`, which usually serves several of ours.
#pragma unroll
  for (int p = 0; p < kSide; ++p) {
    if (const int w = (at.w + min(p, at.positions - 1)) / operand.w; w != held) {
      held = w;
#pragma unroll
      for (int c = 0; c < kSide; ++c) {
        elements[c] = value_at(data, layout, line + w * layout.w + channels[c] * layout.c);
      }
    }
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      combine(tile.values[p][c], elements[c]);
    }
  }
}

// The mean and the factor of each of a tile's positions.
template <class Element>
struct PositionStatistics {
  static constexpr int kSide = Tile<Element>::kSide;

  __device__ PositionStatistics(const Call& call, const Walk<Element>& walk,
                                const Corner& positions) {
    const Measure& measure = call.problem.measure;
    if (!measure.is_per_position()) {
      return;
    }
    Moments<kSide> moments{};
    for (int64_t done = 0; done < walk.channels; done += walk.channel_step()) {
      const Corner at = walk.with_channels(positions, done);
      Tile<Element> tile;
      tile.load(call.operands.input, call.problem.input, at);
      moments.merge(Moments<kSide>::of(at.channels, measure.is_centred(),
                                       [&](int p, int c) { return tile.values[p][c]; }));
    }
    // Each lane merges in an order of its own, so all take the first one's result.
    const int lanes = call.split.channel_lanes;
    moments.merge_lanes(1, lanes);
    moments = moments.from_lane(threadIdx.x % kWarpSize & -lanes);
#pragma unroll
    for (int p = 0; p < kSide; ++p) {
      mean[p] = moments.mean[p];
      factor[p] = norm_factor(measure, moments.count, moments.squares[p]);
    }
  }

  float mean[kSide] = {};
  float factor[kSide] = {};
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    normalize(const __grid_constant__ Call call) {
  constexpr int kSide = Tile<Element>::kSide;
  __shared__ Table table;
  const NormProblem& problem = call.problem;
  const NormOperands& operands = call.operands;
  const Walk<Element> walk(problem, call.split);
  const Corner positions = walk.positions(int64_t{walk.slice} * walk.block_tiles());
  const PositionStatistics<Element> own(call, walk, positions);

  for (int64_t done = 0; done < walk.channels; done += walk.channel_step()) {
    if (done % Table::kChannels == 0) {
      __syncthreads();
      if (done + threadIdx.x < walk.channels) {
        fill_table(call, walk, static_cast<int>(walk.first_channel + done + threadIdx.x), table);
      }
      __syncthreads();
    }
    const Corner at = walk.with_channels(positions, done);
    if (at.positions == 0 || at.channels == 0) {
      continue;
    }
    Tile<Element> tile;
    tile.load(operands.input, problem.input, at);
    if (problem.measure.is_per_position()) {
      tile.for_each(
          [&](float& value, int p, int) { value = (value - own.mean[p]) * own.factor[p]; });
    }
    const int first_entry = static_cast<int>(done % Table::kChannels) + walk.own_channel();
    tile.for_each([&](float& value, int, int c) {
      const int entry = first_entry + min(c, at.channels - 1);
      value = (value - table.mean[entry]) * table.gain[entry] + table.shift[entry];
    });
    if (!is_tabled(problem)) {
      combine_repeated(tile, operands.scale, problem.scale, at, [](float& a, float b) { a *= b; });
      combine_repeated(tile, operands.shift, problem.shift, at, [](float& a, float b) { a += b; });
    }
    // A thread stores only what it has read itself, so the output may be either operand.
    tile.add(operands.residual, problem.residual, at);
#pragma unroll
    for (auto& row : tile.values) {
      activate(problem.activation, problem.slope, row, kSide);
    }
    tile.store(operands.output, problem.output, at);
  }
}

}  // namespace

void launch_norm(const Call& call) {
  const NormProblem& problem = call.problem;
  const bool by_frame =
      (problem.mean.layout.d | problem.factor.layout.d) != 0 ||
      (is_tabled(problem) && (problem.scale.layout.d | problem.shift.layout.d) != 0);
  require(problem.measure.kind != NormKind::kGroup && !varies_in_frame(problem.factor) &&
              (call.split.by_frame || !by_frame),
          "a mean and a factor for each group, which hold for a whole domain");
  require(!problem.measure.is_per_position() || call.split.channels >= problem.channels,
          "all of a position's channels in one block");
  const unsigned blocks = count_blocks(call);
  with_element_type(problem.output.dtype, [&](auto type) {
    launch_kernel(normalize<decltype(type)>, blocks, kThreads, 0, call.stream, call);
  });
}

}  // namespace voxconv::cuda::norm
