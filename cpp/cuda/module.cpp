#include "cuda/common/bindings.h"

NB_MODULE(_cuda, module) {
  module.doc() = "The CUDA kernels, linked against the CUDA runtime.";
  module.attr("TOOLCHAIN") = VOXCONV_TOOLCHAIN;
  voxconv::cuda::bind_kernels(module);
}
