// What a norm works on at a time: some positions of one line, by some channels.
#pragma once

#include "common/norm.h"
#include "cpu/driver/tile.h"

namespace voxconv::cpu {

struct Patch {
  int n, d, h;
  Range w, c;
  bool channels_last;  // Whether a row holds one position's channels, or one channel's positions.

  int rows() const { return channels_last ? w.count : c.count; }
  int length() const { return channels_last ? c.count : w.count; }

  Rows in_buffer(float* buffer) const {
    return {buffer, rows(), length(), round_up<int64_t>(length(), kLineFloats)};
  }

  int64_t offset(const Layout& layout) const {
    return layout.offset(n, d, h, w.first) + c.first * layout.c;
  }

  Block block(const Layout& layout, int64_t pitch, int64_t ahead) const {
    const int64_t row_step = channels_last ? layout.w : layout.c;
    const int64_t column_step = channels_last ? layout.c : layout.w;
    return {layout.dtype, rows(), length(), row_step, column_step, pitch, ahead};
  }

  // The patch where it lies in an operand, if that makes rows of floats, and otherwise `buffer`.
  Rows find(const void* data, const Layout& layout, const Rows& buffer, int64_t ahead) const {
    const Block where = block(layout, 0, 0);
    if (layout.dtype != DType::kFloat32 || where.column_step != 1) {
      return buffer;
    }
    float* values = static_cast<float*>(const_cast<void*>(data)) + offset(layout);
    return {values, rows(), length(), where.row_step, ahead};
  }

  // The same, with the operand's values.
  Rows read(const InstructionSet& isa, const void* data, const Layout& layout, const Rows& buffer,
            int64_t ahead) const {
    const Rows found = find(data, layout, buffer, ahead);
    if (found.values == buffer.values) {
      isa.load(block(layout, buffer.pitch, ahead), element_at(data, layout.dtype, offset(layout)),
               buffer.values);
    }
    return found;
  }
};

// How a tensor is cut into patches. It fixes the order of every sum; the threads do not.
struct Patching {
  int positions;
  int channels;
  bool channels_last;
  int slices;  // Into which the patches of one group's statistics are cut.
  int threads;

  Patch largest() const { return {0, 0, 0, {0, positions}, {0, channels}, channels_last}; }
  int64_t floats() const { return largest().rows() * largest().in_buffer(nullptr).pitch; }
};

}  // namespace voxconv::cpu
