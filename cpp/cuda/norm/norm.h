// The norm kernels' launches. Free of CUDA's headers, so that plain C++ can call them.
#pragma once

#include "common/norm.h"

namespace voxconv::cuda::norm {

// How the work is shared out. A domain is a sample or a frame, and a block stays within one.
struct Split {
  int channel_lanes;  // Of a warp, side by side along the channels. The rest take other positions.
  int channels;       // Of a block.
  int slices;         // The blocks that share a domain's positions.
  bool by_frame;
};

struct Call {
  NormProblem problem;
  NormOperands operands;
  Split split;
  void* workspace;
  void* stream;
};

// Normalises, scales, shifts, adds the residual and activates, into any strides. It takes a
// position's statistics itself, and those of a group from its operands.
void launch_norm(const Call& call);

// Writes each group's mean, and after those its factor. The workspace has 16 bytes for each domain,
// channel and slice.
void launch_statistics(const Call& call);

// Doubles the input's depth, height and width into the problem's, and adds the residual.
void launch_trilinear(const Call& call);

}  // namespace voxconv::cuda::norm
