// A norm's mean, factor, scale and shift, as floats that line up with a patch.
#pragma once

#include "cpu/driver/scratch.h"
#include "cpu/norm/patch.h"

namespace voxconv::cpu {

class Coefficients {
 public:
  using Buffers = std::array<Buffer<float>, 4>;

  // With room for the coefficients of any patch up to `largest`.
  static Buffers add_buffers(const NormProblem& problem, const Patch& largest,
                             ScratchLayout& layout);

  Coefficients(const InstructionSet& isa, const NormProblem& problem, const NormOperands& operands,
               const Buffers& buffers, std::byte* scratch)
      : isa_(isa), problem_(problem), operands_(operands), buffers_(buffers), scratch_(scratch) {}

  // Without a residual. It is valid until the next call, which loads only what has changed.
  const Normalization& at(const Patch& patch);

 private:
  Coefficient load(int index, const Repeated& operand, const void* data, const Patch& patch);

  const InstructionSet& isa_;
  const NormProblem& problem_;
  const NormOperands& operands_;
  const Buffers& buffers_;
  std::byte* scratch_;
  std::array<int64_t, 5> held_[4] = {};  // Describes what each buffer holds.
  Normalization last_{};
  Patch last_patch_{};
};

}  // namespace voxconv::cpu
