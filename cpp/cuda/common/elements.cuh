// Element types, and the conversions between them and float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/common/launch.cuh"

namespace voxconv::cuda {

// Values that move in one aligned load or store.
template <class Element, int kCount_ = kVectorBytes / sizeof(Element)>
struct alignas(kCount_ * sizeof(Element)) Vector {
  static constexpr int kCount = kCount_;
  Element values[kCount];
};

// Calls `function` with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class Function>
VOXCONV_INLINE void with_element_type(DType dtype, Function function) {
  if (dtype == DType::kFloat16) {
    function(__half{});
  } else if (dtype == DType::kBFloat16) {
    function(__nv_bfloat16{});
  } else {
    function(float{});
  }
}

}  // namespace voxconv::cuda
