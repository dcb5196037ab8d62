#include "cpu/driver/scratch.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "cpu/driver/tile.h"

namespace voxconv::cpu {
namespace {

constexpr int kHugePage = 2 << 20;
constexpr int64_t kKeptBytesPerThread = 32 << 20;

std::atomic<int64_t*> spare = nullptr;

int64_t* allocate(int64_t bytes) {
  const int alignment = bytes < kHugePage / 2 ? kCacheLine : kHugePage;
  const int64_t size = round_up(bytes + kCacheLine, alignment);
  auto* header = static_cast<int64_t*>(std::aligned_alloc(alignment, size));
  if (header == nullptr) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) {
    madvise(header, size, MADV_HUGEPAGE);
  }
#endif
  *header = size - kCacheLine;
  return header;
}

}  // namespace

Scratch::Scratch(int64_t bytes, int threads)
    : header_(spare.exchange(nullptr)), keep_(bytes <= threads * kKeptBytesPerThread) {
  if (header_ == nullptr || *header_ < bytes) {
    std::free(header_);
    header_ = allocate(bytes);
  }
  ASAN_POISON_MEMORY_REGION(data(), *header_);
}

Scratch::~Scratch() {
  std::free(keep_ ? spare.exchange(header_) : header_);
}

}  // namespace voxconv::cpu
