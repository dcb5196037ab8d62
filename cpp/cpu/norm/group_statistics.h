// The mean and the factor of each group of channels, over each domain: a sample, or a frame.
//
// Threads take the moments of each channel in each slice of a domain. Those are then merged in the
// order of their numbers, so it cannot matter which thread took which.
#pragma once

#include "cpu/norm/moments.h"

namespace voxconv::cpu {

class GroupStatistics {
 public:
  GroupStatistics(const NormProblem& problem, const InstructionSet& isa, const Patching& patching);

  int64_t workspace_bytes() const { return shared_.bytes; }
  void run(const NormOperands& operands, bool on_openmp) const;

 private:
  struct Partial {
    double count, mean, squares;
  };

  int frames() const { return problem_.measure.per_frame ? problem_.depth : 1; }
  void measure(const void* input, int64_t domain, int slice, Range channels, Partial* partials,
               std::byte* scratch) const;
  void merge(const Partial* partials, int64_t domain, int group, void* output) const;

  NormProblem problem_;
  const InstructionSet& isa_;
  Patching patching_;
  int64_t domains_at_once_;
  ScratchLayout layout_;  // Of one thread.
  Buffer<float> values_;
  Moments::Buffers moments_;
  ScratchLayout shared_;      // It starts with each thread's own.
  Buffer<Partial> partials_;  // By domain, then channel, then slice.
};

}  // namespace voxconv::cpu
