#include "cuda/sm80/pitfalls.h"
#include "cuda/sm80/stock.cuh"

namespace voxconv::cuda {
namespace {

using stock::IteratorAlgorithm;
using stock::ScaleType;
using Published = Row<types::float16, types::float32, 128, 128, 32, 64, 64, 3>;

template <IteratorAlgorithm kIterator, ScaleType::Kind kScale>
void launch_variant(const Experiment& experiment, const Call& call) {
  using Kernel = stock::Fprop<Published, kIterator, stock::Scaling<float, kScale>>;
  const Problem& problem = call.problem;
  const Layout bias = experiment.packed_bias ? problem.output : stock::zero_stride(problem.bias);
  stock::launch_fprop<Kernel>(call, bias, {problem.alpha, experiment.beta});
}

}  // namespace

void launch_experiment(const Experiment& experiment, const Call& call) {
  require(call.operands.bias != nullptr, "a bias");
  if (!experiment.no_beta_scaling) {
    require(!experiment.analytic, "the optimized iterator with ScaleType::Default");
    launch_variant<IteratorAlgorithm::kOptimized, ScaleType::Default>(experiment, call);
  } else if (experiment.analytic) {
    launch_variant<IteratorAlgorithm::kAnalytic, ScaleType::NoBetaScaling>(experiment, call);
  } else {
    launch_variant<IteratorAlgorithm::kOptimized, ScaleType::NoBetaScaling>(experiment, call);
  }
}

}  // namespace voxconv::cuda
