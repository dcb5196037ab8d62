#include "cpu/driver/window.h"

#include "common/padding.h"

namespace voxconv::cpu {
namespace {

void clear(float* voxels, int64_t count, int channels, int pitch) {
  if (channels == pitch) {
    std::fill_n(voxels, count * pitch, 0.0f);
    return;
  }
  for (int64_t voxel = 0; voxel < count; ++voxel) {
    std::fill_n(voxels + voxel * pitch, channels, 0.0f);
  }
}

}  // namespace

WindowAxis::WindowAxis(const AxisMethod& method, Range outputs)
    : axis(method.axis), first_output(outputs.first) {
  const int span = (outputs.count - 1) * axis.stride + (axis.filter - 1) * axis.dilation + 1;
  skips_gaps = int64_t{outputs.count} * axis.filter < span;
  output_step = skips_gaps ? axis.filter : axis.stride;
  tap_step = skips_gaps ? 1 : axis.dilation;
  used_slots = skips_gaps ? outputs.count * axis.filter : span;
  slots =
      used_slots + (round_up<int64_t>(outputs.count, method.outputs) - outputs.count) * axis.stride;
}

int WindowAxis::source(int slot) const {
  if (slot >= used_slots) {
    return kZeroPadding;
  }
  const int coordinate =
      skips_gaps ? tap_coordinate(axis, first_output + slot / axis.filter, slot % axis.filter)
                 : tap_coordinate(axis, first_output, 0) + slot;
  return source_index(axis, coordinate);
}

Window::Window(const Method& method, const Tile& tile)
    : method_(method),
      samples_(tile.n),
      axes_{{{method.axes[0], tile.z}, {method.axes[1], tile.p}, {method.axes[2], tile.q}}} {
  const WindowAxis& w = axes_[2];
  const int64_t start = tap_coordinate(w.axis, tile.q.first, 0);
  const auto slot_of = [&](int64_t coordinate) {
    return static_cast<int>(std::clamp<int64_t>(coordinate - start, 0, w.used_slots));
  };
  inside_ = {slot_of(0), w.skips_gaps ? 0 : slot_of(w.axis.input) - slot_of(0)};
}

bool Window::fits_in_place() const {
  const Problem& problem = method_.problem;
  const Layout& input = problem.input;
  const auto is_pointwise = [](const WindowAxis& along) {
    const Axis& axis = along.axis;
    return axis.filter == 1 && axis.stride == 1 && axis.pad == 0 && axis.output == axis.input;
  };
  const Extents slots = extents();
  const double span = static_cast<double>(slots[0] - 1) * std::abs(input.n) +
                      (slots[1] - 1.0) * std::abs(input.d) + (slots[2] - 1.0) * std::abs(input.h) +
                      (slots[3] - 1.0) * std::abs(input.w);
  return method_.lanes == Lanes::kChannels && input.dtype == DType::kFloat32 && input.c == 1 &&
         problem.group_in_channels() % method_.isa->tile.lanes == 0 &&
         problem.history_frames == 0 && std::ranges::all_of(axes_, is_pointwise) && span < 0x1p31;
}

const float* Window::in_place(const Operands& operands, int first_channel) const {
  return static_cast<const float*>(operands.input) + first_channel +
         method_.problem.input.offset(samples_.first, axes_[0].first_output, axes_[1].first_output,
                                      axes_[2].first_output);
}

void Window::fill(const Operands& operands, Range channels, int pitch, float* buffer) const {
  const Problem& problem = method_.problem;
  const Extents slots = extents();
  const auto fill_part = [&](Range part) {
    for_each_line(slots, [&](int n, int d_slot, int h_slot) {
      float* line = buffer + slots.index(n, d_slot, h_slot, 0) * pitch + part.first;
      const int d = axes_[0].source(d_slot);
      const int h = axes_[1].source(h_slot);
      if (d == kZeroPadding || h == kZeroPadding) {
        return clear(line, slots[3], part.count, pitch);
      }
      const bool in_history = d < problem.history_frames;
      const Layout& layout = in_history ? problem.history : problem.input;
      const int frame = in_history ? d : d - problem.history_frames;
      const int64_t offset =
          layout.offset(samples_.first + n, frame, h, 0) + (channels.first + part.first) * layout.c;
      const void* data = in_history ? operands.history : operands.input;
      fill_line(element_at(data, layout.dtype, offset), layout, part.count, pitch, line);
    });
  };
  for_each_block(channels.count, channels_per_pass(problem.input, channels.count), fill_part);
  if (pitch > channels.count) {
    clear(buffer + channels.count, slots.product(), pitch - channels.count, pitch);
  }
}

void Window::fill_line(const void* source, const Layout& layout, int channels, int pitch,
                       float* line) const {
  const WindowAxis& along = axes_[2];
  for (int slot = 0, count = 1; slot < along.slots; slot += count) {
    const int w = along.source(slot);
    float* target = line + int64_t{slot} * pitch;
    count = slot == inside_.first ? std::max(inside_.count, 1) : 1;
    if (w == kZeroPadding) {
      clear(target, 1, channels, pitch);
      continue;
    }
    // The next line comes next. Where there is none, the next tile continues this one.
    const int64_t ahead = axes_[1].slots > 1 ? layout.h : count * layout.w;
    method_.isa->load({layout.dtype, count, channels, layout.w, layout.c, pitch, ahead},
                      element_at(source, layout.dtype, w * layout.w), target);
  }
}

}  // namespace voxconv::cpu
