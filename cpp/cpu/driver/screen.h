// Finds the outputs for which Winograd's sums are not good enough.
//
// Its transforms add neighbouring inputs, so a large one swamps the others' digits, even in outputs
// where its own tap is zero. They can also overflow early, and turn an infinity into NaN.
//
// A voxel's magnitude is that of its largest channel. The verdict on an output follows from the
// voxels that its sum is made of, and so not from the blocking or the number of threads.
#pragma once

#include <span>

#include "cpu/driver/epilogue.h"
#include "cpu/driver/window.h"

namespace voxconv::cpu {

// Magnitudes whose exponents differ by more than this are too far apart.
constexpr int kWidestSpread = 10;

class Screen {
 public:
  // Positions in a tile, in order. Where `is_wide` is not set, only the non-finite sums are wrong.
  struct Suspects {
    std::span<int32_t> positions;
    const uint8_t* is_wide;
  };

  Screen(const Method& method, const Tile& largest, ScratchLayout& layout);

  // The summation leaves here those of its window's voxels.
  int32_t* magnitudes(std::byte* scratch) const { return magnitudes_.in(scratch); }

  Suspects find(const Method& method, const Tile& tile, const Sums& sums, std::byte* scratch) const;

 private:
  // For each voxel, and after each axis's turn, for each output along that axis.
  struct Exponents {
    Extents extents;
    uint8_t* least;
    uint8_t* most;
  };

  Exponents exponents_under(const Method& method, const Tile& tile, std::byte* scratch) const;

  Buffer<int32_t> magnitudes_;
  Buffer<uint8_t> exponents_[2][2];
  Buffer<int32_t> positions_;
  Buffer<uint8_t> is_wide_;
};

}  // namespace voxconv::cpu
