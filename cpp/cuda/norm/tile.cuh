// What one thread holds: a square of positions along W by channels, one 16-byte vector a side.
//
// It moves as rows if the channels are contiguous, and as columns if the positions are. So a change
// of memory order takes no shared memory, and no instruction beyond the loads and the stores.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/norm/norm.h"

namespace voxconv::cuda::norm {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 2;  // At the least. It leaves a tile all the registers it wants.
constexpr int kMaxChannelLanes = 8;
constexpr unsigned kAllLanes = 0xffffffff;

// A tile's first element, and how much of the tile lies inside the tensor, which may be nothing.
struct Corner {
  int n, d, h, w, c;
  int positions;
  int channels;
};

template <class Element>
struct Tile {
  static constexpr int kSide = Vector<Element>::kCount;

  // Calls visit(value, position, channel) with constants, so that the values stay in registers.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int p = 0; p < kSide; ++p) {
#pragma unroll
      for (int c = 0; c < kSide; ++c) {
        visit(values[p][c], p, c);
      }
    }
  }

  // What lies outside the tensor becomes zero, as does all of an absent one.
  __device__ void load(const void* data, const Layout& layout, const Corner& at) {
    for_each([](float& value, int, int) { value = 0.0f; });
    read(data, layout, at, [](float& value, float loaded) { value = loaded; });
  }

  __device__ void add(const void* data, const Layout& layout, const Corner& at) {
    read(data, layout, at, [](float& value, float loaded) { value += loaded; });
  }

  __device__ void store(void* data, const Layout& layout, const Corner& at) {
    Element* first = static_cast<Element*>(data) + offset(layout, at);
    const bool as_rows = is_vectors(first, at.channels, layout.c, layout.w);
    if (!as_rows && !is_vectors(first, at.positions, layout.w, layout.c)) {
      return for_each([&](float value, int p, int c) {
        if (p < at.positions && c < at.channels) {
          first[p * layout.w + c * layout.c] = static_cast<Element>(value);
        }
      });
    }
    Vector<Element> lines[kSide];
    if (as_rows) {
      for_each(
          [&](float value, int p, int c) { lines[p].values[c] = static_cast<Element>(value); });
    } else {
      for_each(
          [&](float value, int p, int c) { lines[c].values[p] = static_cast<Element>(value); });
    }
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      if (line < (as_rows ? at.positions : at.channels)) {
        // Left to itself, the compiler splits some of these into narrow stores.
        __stwb(reinterpret_cast<uint4*>(first + line * (as_rows ? layout.w : layout.c)),
               reinterpret_cast<uint4&>(lines[line]));
      }
    }
  }

  float values[kSide][kSide];  // By position, then channel.

 private:
  static __device__ int64_t offset(const Layout& layout, const Corner& at) {
    return layout.offset(at.n, at.d, at.h, at.w) + at.c * layout.c;
  }

  // Whether runs of `count` elements at `step`, which lie `line_step` apart, are aligned vectors.
  static __device__ bool is_vectors(const Element* first, int count, int64_t step,
                                    int64_t line_step) {
    const bool aligned = reinterpret_cast<uintptr_t>(first) % kVectorBytes == 0;
    return aligned && count == kSide && step == 1 && line_step % kSide == 0;
  }

  template <class Combine>
  __device__ void read(const void* data, const Layout& layout, const Corner& at, Combine combine) {
    if (data == nullptr) {
      return;
    }
    const Element* first = static_cast<const Element*>(data) + offset(layout, at);
    const bool as_rows = is_vectors(first, at.channels, layout.c, layout.w);
    if (!as_rows && !is_vectors(first, at.positions, layout.w, layout.c)) {
      return for_each([&](float& value, int p, int c) {
        if (p < at.positions && c < at.channels) {
          combine(value, static_cast<float>(first[p * layout.w + c * layout.c]));
        }
      });
    }
    // All the loads start before the first is used, so that they wait for memory together.
    uint4 lines[kSide] = {};
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      if (line < (as_rows ? at.positions : at.channels)) {
        lines[line] =
            *reinterpret_cast<const uint4*>(first + line * (as_rows ? layout.w : layout.c));
      }
    }
    const auto element = [&](int line, int i) {
      return static_cast<float>(reinterpret_cast<Vector<Element>&>(lines[line]).values[i]);
    };
    if (as_rows) {
      for_each([&](float& value, int p, int c) { combine(value, element(p, c)); });
    } else {
      for_each([&](float& value, int p, int c) { combine(value, element(c, p)); });
    }
  }
};

// Finds a thread's tiles. Blocks are numbered by domain, then slice, then channels.
template <class Element>
class Walk {
  static constexpr int kSide = Tile<Element>::kSide;

 public:
  __device__ Walk(const NormProblem& problem, const Split& split)
      : problem_(problem), split_(split), line_tiles_(ceil_div(problem.width, kSide)) {
    const unsigned channel_blocks = ceil_div(problem.channels, split.channels);
    first_channel = blockIdx.x % channel_blocks * split.channels;
    channels = min(split.channels, problem.channels - first_channel);
    slice = blockIdx.x / channel_blocks % split.slices;
    domain = blockIdx.x / channel_blocks / split.slices;
    sample = split.by_frame ? domain / problem.depth : domain;
    frame = split.by_frame ? domain % problem.depth : 0;
  }

  // The tiles along the positions of a domain, and how many of them a block takes at once.
  __device__ int64_t tiles() const {
    return int64_t{split_.by_frame ? 1 : problem_.depth} * problem_.height * line_tiles_;
  }
  __device__ int block_tiles() const { return kThreads / split_.channel_lanes; }

  // The channels that a block takes at once, and where this thread's start among them.
  __device__ int channel_step() const { return split_.channel_lanes * kSide; }
  __device__ int own_channel() const { return threadIdx.x % split_.channel_lanes * kSide; }

  // This thread's tile, when the block's first is number `first`.
  __device__ Corner positions(int64_t first) const {
    const int64_t tile = first + threadIdx.x / split_.channel_lanes;
    if (tile >= tiles()) {
      return {sample, frame};
    }
    const int64_t line = tile / line_tiles_;
    const int w = static_cast<int>(tile % line_tiles_) * kSide;
    const int d = frame + static_cast<int>(line / problem_.height);
    const int h = static_cast<int>(line % problem_.height);
    return {sample, d, h, w, 0, min(kSide, problem_.width - w)};
  }

  // The same positions, at this thread's channels, when the block has done so many of its own.
  __device__ Corner with_channels(Corner at, int64_t done) const {
    const int64_t own = done + own_channel();
    at.c = own < channels ? first_channel + static_cast<int>(own) : 0;
    at.channels = own < channels ? min(kSide, channels - static_cast<int>(own)) : 0;
    return at;
  }

  int domain, sample, frame, slice, first_channel, channels;

 private:
  const NormProblem& problem_;
  const Split& split_;
  int line_tiles_;
};

// Checks a split, and counts its blocks.
inline unsigned count_blocks(const Call& call) {
  const auto [lanes, channels, slices, by_frame] = call.split;
  require(lanes > 0 && kMaxChannelLanes % lanes == 0 && channels > 0 && slices > 0,
          "1, 2, 4 or 8 lanes along the channels, and some work in each block");
  const NormProblem& problem = call.problem;
  const int64_t domains = grid_extent(int64_t{problem.batch} * (by_frame ? problem.depth : 1));
  return grid_extent(int64_t{grid_extent(domains * slices)} * ceil_div(problem.channels, channels));
}

}  // namespace voxconv::cuda::norm
