// Trilinear doubling, with a residual. The problem's extents are the output's.
#pragma once

#include "cpu/driver/scratch.h"
#include "cpu/norm/patch.h"

namespace voxconv::cpu {

class Trilinear {
 public:
  Trilinear(const NormProblem& problem, const InstructionSet& isa, const Patching& patching);

  int64_t workspace_bytes() const { return patching_.threads * layout_.bytes; }
  void run(const NormOperands& operands, bool on_openmp) const;

 private:
  void write(const Patch& patch, const NormOperands& operands, std::byte* scratch) const;

  NormProblem problem_;
  const InstructionSet& isa_;
  Patching patching_;
  ScratchLayout layout_;  // Of one thread.
  Buffer<float> lines_[4], residual_, target_;
};

}  // namespace voxconv::cpu
