// Shares numbered items among threads.
#pragma once

#include <cstdint>
#include <functional>

namespace voxconv::cpu {

using Work = std::function<void(int thread, int64_t item)>;

// Calls work(thread, item), which must not throw, once for each item. The caller is thread 0, and
// a pool lends the others. Several threads may call it at once, and so may a forked child.
// With `on_openmp`, the others are PyTorch's, if it has enough. A Watch may cut it short.
void parallel_for(int64_t items, int threads, bool on_openmp, const Work& work);

}  // namespace voxconv::cpu
