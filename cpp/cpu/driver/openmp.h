// The threads of the OpenMP runtime that PyTorch has loaded. Nothing here links against one.
//
// After each of PyTorch's operators they spin for milliseconds, on the very cores that threads of
// our own would need. Running on them instead makes small layers up to three times as fast.
#pragma once

#include <functional>

namespace voxconv::cpu {

// Calls work(thread) on at most `threads` of them, among which is the caller, and waits. Returns
// false, having done nothing, if that many cannot be had safely.
bool run_on_openmp(int threads, const std::function<void(int)>& work);

}  // namespace voxconv::cpu
