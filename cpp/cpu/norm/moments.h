// The moments of several sets of values, merged patch by patch in double precision.
//
// A patch's values are summed as distances from the mean so far, and the first patch's from its own
// rough mean. So no float32 sum holds much more than its share of the variance, and none cancels.
#pragma once

#include "cpu/driver/scratch.h"
#include "cpu/norm/patch.h"

namespace voxconv::cpu {

class Moments {
 public:
  struct Buffers {
    Buffers() = default;
    Buffers(int sets, ScratchLayout& layout);

    Buffer<double> means, squares;
    Buffer<float> centres, patch_sums, patch_squares;
  };

  Moments(const Measure& measure, int sets, const Buffers& buffers, std::byte* scratch);

  // A set is a position or a channel, as the measure says, so each row or each column adds to one.
  void add(const InstructionSet& isa, const Patch& patch, const Rows& rows);

  double count() const { return count_; }
  double mean(int set) const { return means_[set]; }
  double squares(int set) const { return squares_[set]; }  // About the mean.

  // Each set's mean and factor, rounded. Nothing can be added after this.
  std::pair<const float*, const float*> finish();

 private:
  const Measure measure_;
  const int sets_;
  double count_ = 0;
  double *means_, *squares_;
  float *centres_, *patch_sums_, *patch_squares_;
};

}  // namespace voxconv::cpu
