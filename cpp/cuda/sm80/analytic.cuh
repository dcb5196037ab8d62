// Stock CUTLASS with the analytic iterator, which computes each address anew and so takes a filter
// of any size.
#pragma once

#include "cuda/sm80/stock.cuh"

namespace voxconv::cuda::analytic {

template <class Row>
constexpr Launcher launch = stock::launch_with_bias<Row, stock::IteratorAlgorithm::kAnalytic>;

}  // namespace voxconv::cuda::analytic
