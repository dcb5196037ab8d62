// Stores one warp's accumulators, 16 rows at a time, through shared memory.
//
// The stock epilogue needs a tile whose width is a power of two, and a channels-last output. This
// one takes any multiple of 16, and orders its lanes to suit the output's strides.
#pragma once

#include "cuda/common/epilogue.cuh"

namespace voxconv::cuda::fused {

// The part of the output that one warp holds.
struct WarpRegion {
  int first_row;
  int first_k;
  int end_k;
  int64_t output_offset;  // Where this slice's partial sums start, under split-K.
};

template <class WarpShape>
class WarpEpilogue {
  // The shape of one mma's result, of which a lane holds two pairs, 8 rows apart.
  static constexpr int kSlabRows = 16;
  static constexpr int kMmaColumns = 8;
  static constexpr int kLanesPerRow = 4;

  static constexpr int kSlabs = WarpShape::kM / kSlabRows;
  static constexpr int kRunsPerRow = WarpShape::kN / kRunLength;
  static constexpr int kRunsPerLane = kSlabRows * kRunsPerRow / kWarpSize;
  static_assert(WarpShape::kM % kSlabRows == 0 &&
                kRunsPerLane * kWarpSize == kSlabRows * kRunsPerRow);
  static_assert(kRunsPerLane % 2 == 0, "the residual is read in two batches");

 public:
  struct SharedStorage {
    // Eight spare columns put the rows that are written together into different banks.
    alignas(kVectorBytes) float sums[kSlabRows][WarpShape::kN + 8];
    RowOffsets rows[kSlabRows];
  };

  __device__ WarpEpilogue(const Problem& problem, const Operands& operands,
                          const WarpRegion& region, SharedStorage& shared)
      : problem_(problem), operands_(operands), region_(region), shared_(shared) {}

  template <class Accumulators>
  __device__ void store(const Positions& positions, const Accumulators& accumulators) {
    // Kept as a loop, so that the activations are compiled once.
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int first_row = region_.first_row + slab * kSlabRows;
      rows_ = positions.count() - first_row;
      if (lane_ < kSlabRows) {
        // Rows past the end are never stored, so any offsets do for them.
        RowOffsets offsets = row_offsets(problem_, positions[first_row + lane_]);
        offsets.output += region_.output_offset;
        shared_.rows[lane_] = offsets;
      }
      stage(accumulators, slab);
      __syncwarp();
      if (operands_.residual != nullptr) {
        add_residual();
      }
      finish();
      __syncwarp();
    }
  }

 private:
  // One of a lane's runs in the slab. `count` is not positive if it lies outside the output.
  struct Place {
    Run& sums;
    const RowOffsets& row;
    int k;
    int count;
  };

  // Neighbouring lanes take neighbours in memory: channels if those are last, else positions.
  __device__ Place place(int run) const {
    const unsigned index = run * kWarpSize + lane_;
    const bool channels_last = problem_.output.c == 1;
    const int row = channels_last ? index / kRunsPerRow : index % kSlabRows;
    const int column = kRunLength * (channels_last ? index % kRunsPerRow : index / kSlabRows);
    const int k = region_.first_k + column;
    return {*reinterpret_cast<Run*>(&shared_.sums[row][column]), shared_.rows[row], k,
            row < rows_ ? min(kRunLength, region_.end_k - k) : 0};
  }

  template <class Accumulators>
  __device__ void stage(const Accumulators& accumulators, int slab) {
    const auto write = [&](int row, int column, int first) {
      *reinterpret_cast<float2*>(&shared_.sums[row][column]) = make_float2(
          problem_.alpha * accumulators[first], problem_.alpha * accumulators[first + 1]);
    };
    // Registers cannot be indexed at run time, so each slab has its own copy of the stores.
#pragma unroll
    for (int m = 0; m < kSlabs; ++m) {
      if (m != slab) {
        continue;
      }
#pragma unroll
      for (int n = 0; n < WarpShape::kN / kMmaColumns; ++n) {
        const int first = 4 * (m + n * kSlabs);
        const int row = lane_ / kLanesPerRow;
        const int column = n * kMmaColumns + 2 * (lane_ % kLanesPerRow);
        write(row, column, first);
        write(row + kSlabRows / 2, column, first + 2);
      }
    }
  }

  __device__ void add_residual() {
    const Layout& layout = problem_.residual;
    const int64_t steps = layout.n | layout.d | layout.h | layout.w;
    const bool whole_runs = (steps | region_.first_k | region_.end_k) % kRunLength == 0;
    with_element_type(layout.dtype, [&](auto type) {
      const auto* residual = static_cast<const decltype(type)*>(operands_.residual);
      if (whole_runs && is_one_vector(residual, layout.c, kRunLength)) {
        add_residual<true>(residual);
      } else {
        add_residual<false>(residual);
      }
    });
  }

  // A batch's loads all start before the first is used, so that they wait for memory together. A
  // whole slab's would spill registers. The lane later stores the same elements that it reads here,
  // so the residual may be the output.
  template <bool kOneVector, class Element>
  __device__ void add_residual(const Element* residual) {
    constexpr int kBatch = kRunsPerLane / 2;
    const int64_t stride = problem_.residual.c;
#pragma unroll 1
    for (int first = 0; first < kRunsPerLane; first += kBatch) {
      Vector<Element, kRunLength> loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Place at = place(first + i);
        const Element* source = residual + at.row.residual + at.k * stride;
        loaded[i] = load_run<kOneVector>(source, stride, at.count);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Run sums = place(first + i).sums;
        accumulate(sums, loaded[i]);
        place(first + i).sums = sums;
      }
    }
  }

  __device__ void finish() {
#pragma unroll 1
    for (int run = 0; run < kRunsPerLane; ++run) {
      if (const Place at = place(run); at.count > 0) {
        add_bias_and_store(problem_, operands_, at.row, at.k, at.count, at.sums);
      }
    }
  }

  const Problem& problem_;
  const Operands& operands_;
  const WarpRegion region_;
  SharedStorage& shared_;
  const int lane_ = threadIdx.x % kWarpSize;
  int rows_;  // Of the output, from the current slab's first on.
};

}  // namespace voxconv::cuda::fused
