// The statistics of groups of channels, in two launches and with no atomics.
#include "cuda/norm/moments.cuh"

namespace voxconv::cuda::norm {
namespace {

constexpr int kWarps = kThreads / kWarpSize;

// Of one channel in one slice of a domain. They lie by domain, then channel, then slice.
struct alignas(kVectorBytes) Partial {
  Moments<1> moments;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    measure_slice(const __grid_constant__ Call call) {
  constexpr int kSide = Tile<Element>::kSide;
  __shared__ Moments<1> of_warps[kWarps][kMaxChannelLanes * kSide];
  const NormProblem& problem = call.problem;
  const Walk<Element> walk(problem, call.split);

  Moments<kSide> moments{};
  const int64_t step = int64_t{call.split.slices} * walk.block_tiles();
  for (int64_t first = int64_t{walk.slice} * walk.block_tiles(); first < walk.tiles();
       first += step) {
    const Corner at = walk.with_channels(walk.positions(first), 0);
    Tile<Element> tile;
    tile.load(call.operands.input, problem.input, at);
    moments.merge(
        Moments<kSide>::of(at.positions, true, [&](int c, int p) { return tile.values[p][c]; }));
  }

  moments.merge_lanes(call.split.channel_lanes, kWarpSize);
  if (threadIdx.x % kWarpSize < call.split.channel_lanes) {
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      of_warps[threadIdx.x / kWarpSize][walk.own_channel() + c] = {
          moments.count, {moments.mean[c]}, {moments.squares[c]}};
    }
  }
  __syncthreads();
  if (threadIdx.x < walk.channels) {
    Moments<1> total{};
    for (const auto& of_warp : of_warps) {
      total.merge(of_warp[threadIdx.x]);
    }
    const int64_t row = int64_t{walk.domain} * problem.channels + walk.first_channel + threadIdx.x;
    static_cast<Partial*>(call.workspace)[row * call.split.slices + walk.slice].moments = total;
  }
}

// A block takes one group of one domain, whose partial moments are neighbours.
__global__ void __launch_bounds__(kThreads) merge_slices(const __grid_constant__ Call call) {
  __shared__ Moments<1> of_warps[kWarps];
  const NormProblem& problem = call.problem;
  const int groups = problem.measure.groups;
  const int64_t count = int64_t{problem.channels / groups} * call.split.slices;
  const Partial* partials = static_cast<const Partial*>(call.workspace) + blockIdx.x * count;

  Moments<1> moments{};
  for (int64_t index = threadIdx.x; index < count; index += kThreads) {
    moments.merge(partials[index].moments);
  }
  moments.merge_lanes(1, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) {
    of_warps[threadIdx.x / kWarpSize] = moments;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) {
      moments.merge(of_warps[warp]);
    }
    const int domain = blockIdx.x / groups;
    const int frames = call.split.by_frame ? problem.depth : 1;
    const Layout& layout = problem.output;
    float* mean = static_cast<float*>(call.operands.output) + blockIdx.x % groups * layout.c +
                  layout.offset(domain / frames, domain % frames, 0, 0);
    mean[0] = moments.mean[0];
    mean[groups * layout.c] = norm_factor(problem.measure, moments.count, moments.squares[0]);
  }
}

}  // namespace

void launch_statistics(const Call& call) {
  const NormProblem& problem = call.problem;
  const Measure& measure = problem.measure;
  require(measure.kind == NormKind::kGroup && measure.per_frame == call.split.by_frame,
          "groups, over the domains of the split");
  const unsigned blocks = count_blocks(call);
  with_element_type(problem.input.dtype, [&](auto type) {
    using Element = decltype(type);
    require(call.split.channels == call.split.channel_lanes * Tile<Element>::kSide,
            "one tile of channels for each lane");
    launch_kernel(measure_slice<Element>, blocks, kThreads, 0, call.stream, call);
  });
  const int64_t domains = int64_t{problem.batch} * (measure.per_frame ? problem.depth : 1);
  launch_kernel(merge_slices, grid_extent(domains * measure.groups), kThreads, 0, call.stream,
                call);
}

}  // namespace voxconv::cuda::norm
