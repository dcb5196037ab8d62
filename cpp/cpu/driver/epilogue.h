// From a tile's float32 sums to stored outputs: alpha, bias, residual, activation, one rounding.
#pragma once

#include "cpu/driver/method.h"
#include "cpu/driver/phases.h"
#include "cpu/driver/scratch.h"

namespace voxconv::cpu {

// `pitch` floats for each position of `extents`, which cover a tile.
struct Sums {
  float* values;
  Extents extents;
  int pitch;

  float* line(int n, int z, int p) const { return values + extents.index(n, z, p, 0) * pitch; }
};

class Epilogue {
 public:
  Epilogue(int largest_pitch, ScratchLayout& layout);

  // The sums are those of all the phases.
  void finish(const Method& method, const Interleaving& interleaving, const Operands& operands,
              const Tile& tile, Filters filters, const Sums& sums, std::byte* scratch) const;

 private:
  void finish_lines(const InstructionSet& isa, const Problem& problem, const Operands& operands,
                    const Tile& tile, Filters filters, const Sums& sums, std::byte* scratch) const;

  Buffer<float> bias_;
  Buffer<float> residual_;
};

}  // namespace voxconv::cpu
