// From a row of the implicit GEMM to its place in the output.
#pragma once

#include <cutlass/fast_math.h>

#include "cuda/common/launch.cuh"

namespace voxconv::cuda {

struct Position {
  int n, z, p, q;
};

// Numbers the output positions with Q fastest, and divides by multiplying.
class Positions {
 public:
  explicit Positions(const Problem& problem)
      : count_(static_cast<int>(problem.positions())),
        by_z_(problem.d.output),
        by_p_(problem.h.output),
        by_q_(problem.w.output) {
    // The margin lets a kernel number the rows of a partial last tile.
    require(problem.positions() <= 1 << 30, "at most 2^30 output positions in one launch");
  }

  __host__ __device__ int count() const { return count_; }

  __device__ Position operator[](int index) const {
    Position position;
    const int row = by_q_.divmod(position.q, index);
    const int frame = by_p_.divmod(position.p, row);
    position.n = by_z_.divmod(position.z, frame);
    return position;
  }

 private:
  int count_;
  cutlass::FastDivmod by_z_, by_p_, by_q_;
};

}  // namespace voxconv::cuda
