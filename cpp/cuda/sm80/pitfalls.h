// The bias experiment, mistakes included. None of it is in the kernel table, so conv3d cannot
// reach it.
#pragma once

#include "cuda/common/registry.h"

namespace voxconv::cuda {

struct Experiment {
  bool analytic;         // Otherwise the optimized iterator.
  bool no_beta_scaling;  // Otherwise ScaleType::Default.
  float beta;
  bool packed_bias;  // Describes the bias with the output's strides, in place of zeros.
};

// Takes float16 operands, and a float32 bias and output.
void launch_experiment(const Experiment& experiment, const Call& call);

}  // namespace voxconv::cuda
