// Padding, history and upsampling as index rules, so that no kernel needs a larger copy.
#pragma once

#include "common/problem.h"

namespace voxconv {

constexpr int kZeroPadding = -1;

// Where `tap` of the filter lies for `output`, counted from the first unpadded element.
VOXCONV_INLINE int tap_coordinate(const Axis& axis, int output, int tap) {
  return output * axis.stride - axis.pad + tap * axis.dilation;
}

// The index of the element that `coordinate` reads, or kZeroPadding.
VOXCONV_INLINE int source_index(const Axis& axis, int coordinate) {
  if (static_cast<unsigned>(coordinate) < static_cast<unsigned>(axis.input)) {
    return coordinate;
  }
  const int last = axis.input - 1;
  if (axis.mode == PadMode::kZeros) {
    return kZeroPadding;
  }
  if (axis.mode == PadMode::kReplicate) {
    return coordinate < 0 ? 0 : last;
  }
  if (axis.mode == PadMode::kReflect) {
    return coordinate < 0 ? -coordinate : last - (coordinate - last);
  }
  const int remainder = coordinate % axis.input;
  return remainder < 0 ? remainder + axis.input : remainder;
}

// Where the element at a source index past the history is stored, or kZeroPadding.
VOXCONV_INLINE int stored_index(const Axis& axis, int index) {
  if (axis.expansion() == 1) {
    return index;
  }
  return index < 0 || index % axis.spacing != 0 ? kZeroPadding : index / axis.expansion();
}

// The channels at one position of the input or the history. `data` is null in zero padding.
template <class Element>
struct Voxel {
  const Element* data;
  int64_t channel_stride;
};

// The voxel of sample `n` at the source indices (d, h, w), where d counts the history first.
template <class Element>
VOXCONV_INLINE Voxel<Element> find_voxel(const Problem& problem, const Operands& operands, int n,
                                         int d, int h, int w) {
  if ((d | h | w) < 0) {
    return {nullptr, 0};
  }
  if (d < problem.history_frames) {
    const auto* history = static_cast<const Element*>(operands.history);
    return {history + problem.history.offset(n, d, h, w), problem.history.c};
  }
  const auto* input = static_cast<const Element*>(operands.input);
  return {input + problem.input.offset(n, d - problem.history_frames, h, w), problem.input.c};
}

// The same, on axes that may be upsampled or spaced. The history is stored at full size.
template <class Element>
VOXCONV_INLINE Voxel<Element> find_expanded_voxel(const Problem& problem, const Operands& operands,
                                                  int n, int d, int h, int w) {
  if (problem.is_expanded() && d >= problem.history_frames) {
    const int frame = stored_index(problem.d, d - problem.history_frames);
    d = frame == kZeroPadding ? kZeroPadding : frame + problem.history_frames;
    h = stored_index(problem.h, h);
    w = stored_index(problem.w, w);
  }
  return find_voxel<Element>(problem, operands, n, d, h, w);
}

}  // namespace voxconv
