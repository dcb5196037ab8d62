// The driver: cuts a convolution into items, and runs them on threads.
#pragma once

#include <optional>

#include "cpu/driver/epilogue.h"
#include "cpu/driver/screen.h"
#include "cpu/driver/summation.h"

namespace voxconv::cpu {

// None of this changes a result's bits.
struct Blocking {
  std::array<int, 4> tile;  // Along N, Z, P and Q.
  int panels;               // That share one window.
  int threads;
  bool packs_whole;  // Or else each item packs the weights that it needs, block by block.
};

class Convolution {
 public:
  Convolution(const Method& method, const std::vector<Source>& sources,
              const Interleaving& interleaving, const Blocking& blocking);

  int64_t packed_floats() const;
  int64_t workspace_bytes() const;  // Of a call without `packed`.

  void pack(const void* weight, float* packed) const;
  void run(const Arrays& arrays, const float* packed, bool on_openmp) const;

 private:
  const Method& method() const { return summation_.method(); }
  int64_t items() const;
  Item item_at(int64_t index) const;

  void pack(const void* weight, float* packed, std::byte* scratch, bool on_openmp) const;
  void run_item(const Arrays& arrays, const float* packed, int64_t index, std::byte* scratch) const;
  void redo(const Arrays& arrays, const Item& item, const Screen::Suspects& suspects,
            const Sums& sums, std::byte* scratch) const;

  Blocking blocking_;
  ScratchLayout layout_;  // Of one thread.
  Summation summation_;
  Epilogue epilogue_;
  Buffer<float> sums_;
  std::optional<Screen> screen_;  // These three are for the outputs that Winograd spoils.
  std::optional<Summation> direct_;
  Buffer<float> direct_sums_;
};

}  // namespace voxconv::cpu
