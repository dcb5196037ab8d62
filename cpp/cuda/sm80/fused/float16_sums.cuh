// A warp's products summed in float16, which GeForce cards do at twice the rate.
//
// Each mma rounds its sum to 11 bits, so the error of a long chain would grow without bound. Short
// chains are therefore added into float32 totals.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

namespace voxconv::cuda::fused {

// The mma instructions in one chain. The checker's tolerance and the contract follow from it.
constexpr int kChainLength = 8;

// Takes the place of the main loop's accumulators. Both parts lie alike across the lanes.
template <int kCount>
struct ChainedSums {
  using Totals = cutlass::Array<float, kCount>;
  using Chain = cutlass::Array<cutlass::half_t, kCount>;

  Totals totals;
  Chain chain;
  int length;

  __device__ void clear() {
    totals.clear();
    start_chain();
  }

  __device__ void start_chain() {
    chain.clear();
    length = 0;
  }

  __device__ Totals value() const {
    const cutlass::NumericArrayConverter<float, cutlass::half_t, kCount> widen;
    return cutlass::plus<Totals>{}(totals, widen(chain));
  }

  // The main loop names this, in a branch that only 3xTF32 takes.
  __device__ void operator+=(const ChainedSums& other) {
    totals = cutlass::plus<Totals>{}(totals, other.value());
  }
};

template <class WarpMma>
struct SumInChains : WarpMma {
  using FragmentC = ChainedSums<WarpMma::FragmentC::kElements>;

  // The main loop gives the same object as the first argument and the last.
  __device__ void operator()(FragmentC& sums, const typename WarpMma::TransformedFragmentA& input,
                             const typename WarpMma::TransformedFragmentB& weight,
                             const FragmentC&) const {
    WarpMma::operator()(sums.chain, input, weight, sums.chain);
    if (++sums.length == kChainLength) {
      sums.totals = sums.value();
      sums.start_chain();
    }
  }
};

template <int kCount>
__device__ cutlass::Array<float, kCount> in_float32(const ChainedSums<kCount>& sums) {
  return sums.value();
}

template <int kCount>
__device__ const cutlass::Array<float, kCount>& in_float32(
    const cutlass::Array<float, kCount>& sums) {
  return sums;
}

}  // namespace voxconv::cuda::fused
