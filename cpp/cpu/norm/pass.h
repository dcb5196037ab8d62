// One pass over a tensor. It either normalises it, or only writes each position's statistics.
#pragma once

#include "cpu/norm/coefficients.h"
#include "cpu/norm/moments.h"

namespace voxconv::cpu {

class NormPass {
 public:
  NormPass(const NormProblem& problem, const InstructionSet& isa, const Patching& patching,
           bool only_measures);

  int64_t workspace_bytes() const { return patching_.threads * layout_.bytes; }
  void run(const NormOperands& operands, bool on_openmp) const;

 private:
  class Worker;

  int64_t patches() const;
  Patch patch_at(int64_t index) const;

  NormProblem problem_;
  const InstructionSet& isa_;
  Patching patching_;
  bool only_measures_;
  ScratchLayout layout_;  // Of one thread.
  Buffer<float> values_, residual_;
  Coefficients::Buffers coefficients_;
  Moments::Buffers moments_;
};

}  // namespace voxconv::cpu
