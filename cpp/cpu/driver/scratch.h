// Working memory: where each buffer lies in it, and where it comes from.
#pragma once

#include <cstddef>
#include <cstdint>

// AddressSanitizer is told that only the buffers are memory, and not the gaps between them.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace voxconv::cpu {

constexpr int kCacheLine = 64;

template <class Value>
struct Buffer {
  int64_t offset = 0;
  int64_t bytes = 0;

  Value* in(std::byte* scratch) const {
    ASAN_UNPOISON_MEMORY_REGION(scratch + offset, bytes);
    return reinterpret_cast<Value*>(scratch + offset);
  }
};

// Lays buffers out one after another, each on cache lines of its own.
struct ScratchLayout {
  int64_t bytes = 0;

  template <class Value = float>
  Buffer<Value> add(int64_t count) {
    const Buffer<Value> buffer{bytes, count * static_cast<int64_t>(sizeof(Value))};
    bytes += (buffer.bytes / kCacheLine + 1) * kCacheLine;
    return buffer;
  }
};

// Uninitialised memory for one call. Fresh pages cost more than a small convolution does, so the
// process keeps one block, of moderate size, from call to call.
class Scratch {
 public:
  Scratch(int64_t bytes, int threads);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  std::byte* data() const { return reinterpret_cast<std::byte*>(header_) + kCacheLine; }

 private:
  int64_t* header_;  // The block's first line, which holds its size.
  bool keep_;
};

}  // namespace voxconv::cpu
