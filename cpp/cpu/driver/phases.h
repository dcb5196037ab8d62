// The phases of a transposed or upsampled convolution: ordinary ones that share a window, and whose
// outputs are interleaved. Any other convolution is its own single phase.
//
// The method's problem has the taps of all the phases, and the outputs of the first.
#pragma once

#include <vector>

#include "cpu/driver/tile.h"

namespace voxconv::cpu {

struct Phase {
  Problem problem;
  std::array<int, 3> place;  // Of its first output in the whole.
  int64_t weight_offset;     // In bytes, from the method's weight to its own.
};

struct Interleaving {
  std::array<int, 3> periods;
  std::array<int, 3> outputs;  // Of the whole.
  std::vector<Phase> phases;   // The sums of any that is missing are zero.

  int places(int axis) const { return std::min(periods[axis], outputs[axis]); }
  int64_t places() const { return int64_t{places(0)} * places(1) * places(2); }

  // The sums of a tile lie by place in depth, place in height, position, and place in width. So
  // each line is complete and in order, and is stored as any other. This counts in positions.
  int64_t first_sum(const std::array<int, 3>& place, int64_t tile_positions) const {
    return (int64_t{place[0]} * places(1) + place[1]) * tile_positions * places(2) + place[2];
  }
};

}  // namespace voxconv::cpu
