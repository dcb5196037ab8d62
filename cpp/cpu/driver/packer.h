// Brings weights into the order in which the micro-kernel reads them, as float32, transformed.
//
// One panel, for one block of channels, becomes [point][chunk][tap][channel][filter]. For dot
// products, the last two change places.
#pragma once

#include "cpu/driver/method.h"
#include "cpu/driver/scratch.h"

namespace voxconv::cpu {

class Packer {
 public:
  Packer(const Method& method, ScratchLayout& layout);

  const Method& method() const { return method_; }

  // In the whole packed weight, which is [set][panel][block of channels].
  int64_t offset(int set, int panel, int first_channel) const;

  void pack(const void* weight, Filters filters, Range channels, float* target,
            std::byte* scratch) const;

 private:
  void gather(const void* weight, Filters filters, Range channels, float* target) const;
  void gather_by_tap(const void* weight, Filters filters, Range channels, float* target) const;
  void gather_rounds(const void* weight, Filters lanes, Range rounds, float* target) const;
  void transform(const float* chunk, int channels, float* target, int64_t point_step,
                 std::byte* scratch) const;

  Method method_;
  Buffer<float> gathered_;
  Buffer<float> stages_[2];
};

}  // namespace voxconv::cpu
