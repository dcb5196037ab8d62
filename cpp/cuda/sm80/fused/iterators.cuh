// Tile iterators for CUTLASS's main loop that pad by index, read the history through a second
// pointer, and keep every offset in 64 bits.
//
// The stock iterators step through the taps inside a block of channels, adding a fixed increment
// to each pointer. No fixed increment describes a replicated border or a second buffer, so these
// reverse the two loops: an address is worked out once for a tap, and serves all its channels.
#pragma once

#include <cutlass/array.h>

#include "common/padding.h"
#include "cuda/common/positions.cuh"

namespace voxconv::cuda::fused {

// One block's share of the reduction. A step is one tile of channels at one tap.
struct Reduction {
  int first_tap;
  int first_channel;
  int steps;
  int channels;  // Of one group.
};

// What the two iterators share: the walk over the reduction, and over a thread's rows.
template <class Element_, class ThreadMap_>
class TileWalk {
 public:
  using Element = Element_;
  using ThreadMap = ThreadMap_;
  using AccessType = cutlass::AlignedArray<Element, ThreadMap::kElementsPerAccess>;
  static constexpr int kAccessesPerVector = 1;
  static_assert(ThreadMap::Iterations::kContiguous == 1, "a thread reads one vector of a row");

  __device__ void set_iteration_index(int index) { row_ = index; }
  __device__ void operator++() { ++row_; }

 protected:
  static constexpr int kTileK = ThreadMap::Shape::kContiguous;
  static constexpr int kRows = ThreadMap::Iterations::kStrided;
  static constexpr int kRowStep = ThreadMap::Delta::kStrided;

  __device__ explicit TileWalk(const Reduction& reduction)
      : column_(ThreadMap::initial_offset(threadIdx.x).contiguous()),
        channel_(reduction.first_channel),
        channels_(reduction.channels),
        steps_left_(reduction.steps) {}

  __device__ static int first_row() { return ThreadMap::initial_offset(threadIdx.x).strided(); }

  // The channel that this thread's vector starts at.
  __device__ int channel() const { return channel_ + column_; }

  // The main loop prefetches past its last step, and a tap's last tile may be partial.
  __device__ bool in_range() const { return steps_left_ > 0 && channel() < channels_; }

  // Moves on one step, and returns whether that starts a new tap. All threads agree on it.
  __device__ bool step() {
    --steps_left_;
    channel_ += kTileK;
    if (channel_ < channels_) {
      return false;
    }
    channel_ = 0;
    return true;
  }

  int row_ = 0;

 private:
  int column_;
  int channel_;
  int channels_;
  int steps_left_;
};

template <class Element, class ThreadMap>
class ActivationIterator : public TileWalk<Element, ThreadMap> {
  using Base = TileWalk<Element, ThreadMap>;
  using Base::kRows;

  // Neighbouring lanes read different vectors of the same rows. Each locates a share of those
  // rows and hands the addresses round, which saves both instructions and registers.
  static constexpr int kLanesPerRow = Base::kTileK / ThreadMap::kElementsPerAccess;
  static constexpr int kOwnRows = ceil_div(kRows, kLanesPerRow);

 public:
  __device__ ActivationIterator(const Problem& problem, const Operands& operands,
                                const Positions& positions, const Reduction& reduction,
                                int tile_row, int group)
      : Base(reduction),
        problem_(problem),
        operands_(operands),
        group_channel_(group * reduction.channels),
        t_(reduction.first_tap / problem.w.filter / problem.h.filter),
        r_(reduction.first_tap / problem.w.filter % problem.h.filter),
        s_(reduction.first_tap % problem.w.filter) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const int row = own * kLanesPerRow + threadIdx.x % kLanesPerRow;
      // Rows past the end repeat the last one. The epilogue drops them, so they need no mask.
      const int index = tile_row + Base::first_row() + row * Base::kRowStep;
      own_[own] = positions[min(index, positions.count() - 1)];
    }
    locate_lines();
    locate_rows();
  }

  __device__ bool valid() const { return this->in_range() && rows_[this->row_] != 0; }

  __device__ const typename Base::AccessType* get() const {
    const uintptr_t address = rows_[this->row_] + unsigned(this->channel()) * sizeof(Element);
    return reinterpret_cast<const typename Base::AccessType*>(address);
  }

  __device__ void advance() {
    if (!this->step()) {
      return;
    }
    if (++s_ == problem_.w.filter) {
      s_ = 0;
      if (++r_ == problem_.h.filter) {
        r_ = 0;
        ++t_;
      }
      locate_lines();
    }
    locate_rows();
  }

 private:
  // The line of the input, along W, that a row reads at all the taps of one filter row.
  struct Line {
    const Element* first;  // Null in zero padding.
    bool in_history;
  };

  __device__ void locate_lines() {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const Position& at = own_[own];
      const int d = source_index(problem_.d, tap_coordinate(problem_.d, at.z, t_));
      const int h = source_index(problem_.h, tap_coordinate(problem_.h, at.p, r_));
      lines_[own] = {find_voxel<Element>(problem_, operands_, at.n, d, h, 0).data,
                     d < problem_.history_frames};
    }
  }

  __device__ uintptr_t locate(const Line& line, int q) const {
    const int w = source_index(problem_.w, tap_coordinate(problem_.w, q, s_));
    const int64_t step = line.in_history ? problem_.history.w : problem_.input.w;
    const auto address = reinterpret_cast<uintptr_t>(line.first + w * step + group_channel_);
    return line.first == nullptr || w == kZeroPadding ? 0 : address;
  }

  __device__ void locate_rows() {
    constexpr unsigned kAllLanes = 0xffffffff;
    uintptr_t located[kOwnRows];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      located[own] = locate(lines_[own], own_[own].q);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      rows_[row] =
          __shfl_sync(kAllLanes, located[row / kLanesPerRow], row % kLanesPerRow, kLanesPerRow);
    }
  }

  const Problem& problem_;
  const Operands& operands_;
  int group_channel_;
  int t_, r_, s_;
  Position own_[kOwnRows];
  Line lines_[kOwnRows];
  uintptr_t rows_[kRows];  // Each row's voxel at this tap; 0 in zero padding.
};

// The weight is channels-last, with one stride, `w`, from each tap to the next.
template <class Element, class ThreadMap>
class FilterIterator : public TileWalk<Element, ThreadMap> {
  using Base = TileWalk<Element, ThreadMap>;

 public:
  // The tile holds the filters from `first_k` up to `end_k`.
  __device__ FilterIterator(const Problem& problem, const Operands& operands,
                            const Reduction& reduction, int first_k, int end_k)
      : Base(reduction),
        layout_(problem.weight),
        filters_left_(end_k - first_k - Base::first_row()),
        tap_(static_cast<const Element*>(operands.weight) +
             layout_.offset(first_k + Base::first_row(), 0, 0, reduction.first_tap)) {}

  __device__ bool valid() const {
    return this->in_range() && this->row_ * Base::kRowStep < filters_left_;
  }

  __device__ const typename Base::AccessType* get() const {
    const Element* filter = tap_ + this->row_ * Base::kRowStep * layout_.n;
    return reinterpret_cast<const typename Base::AccessType*>(filter + unsigned(this->channel()));
  }

  __device__ void advance() {
    if (this->step()) {
      tap_ += layout_.w;
    }
  }

 private:
  const Layout& layout_;
  int filters_left_;
  const Element* tap_;
};

}  // namespace voxconv::cuda::fused
