// Launches a kernel, and reports a failure in CUDA's own words.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <string>

#include "cuda/common/registry.h"

namespace voxconv::cuda {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw KernelError(std::string(action) + " failed with " + cudaGetErrorName(status) + ": " +
                      cudaGetErrorString(status));
  }
}

// For the planner's promises that memory safety rests on.
inline void require(bool holds, const char* rule) {
  if (!holds) {
    throw KernelError(std::string("refused, because it needs ") + rule);
  }
}

// Whether every voxel of an operand can be read in aligned 16-byte vectors of channels.
inline bool is_vector_aligned(const void* data, const Layout& layout) {
  const int64_t strides = layout.n | layout.d | layout.h | layout.w;
  const auto bits = reinterpret_cast<uintptr_t>(data) | strides * size_of(layout.dtype);
  return data == nullptr || (bits % kVectorBytes == 0 && layout.c == 1);
}

inline void require_vector_input(const Call& call) {
  require(is_vector_aligned(call.operands.input, call.problem.input) &&
              is_vector_aligned(call.operands.history, call.problem.history),
          "a channels-last input aligned to 16 bytes");
}

inline unsigned grid_extent(int64_t blocks) {
  require(blocks <= INT_MAX, "fewer than 2^31 blocks");
  return static_cast<unsigned>(blocks);
}

template <class Params>
void launch_kernel(void (*kernel)(Params), dim3 grid, int threads, size_t shared_bytes,
                   void* stream, Params params) {
  constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;
  const auto* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > kSharedBytesWithoutOptIn) {
    // The opt-in belongs to one device, so it is made on every launch and never remembered.
    check_cuda(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(shared_bytes)),
               "reserving shared memory");
  }
  void* arguments[] = {&params};
  check_cuda(cudaLaunchKernel(function, grid, dim3(threads), arguments, shared_bytes,
                              static_cast<cudaStream_t>(stream)),
             "the launch");
}

}  // namespace voxconv::cuda
