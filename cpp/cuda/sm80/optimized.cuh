// Stock CUTLASS with the optimized iterator, which keeps one mask bit for each filter position.
#pragma once

#include "cuda/sm80/stock.cuh"

namespace voxconv::cuda::optimized {

template <class Row>
constexpr Launcher launch = stock::launch_with_bias<Row, stock::IteratorAlgorithm::kOptimized>;

}  // namespace voxconv::cuda::optimized
