#include "cpu/driver/fill.h"

#include "common/padding.h"

namespace voxconv::cpu {
namespace {

void clear(float* voxels, int64_t count, int channels, int64_t pitch) {
  if (channels == pitch) {
    std::fill_n(voxels, count * pitch, 0.0f);
    return;
  }
  for (int64_t voxel = 0; voxel < count; ++voxel) {
    std::fill_n(voxels + voxel * pitch, channels, 0.0f);
  }
}

// A source, or the history.
struct Origin {
  const void* data;
  const Layout& layout;
  Coefficients* coefficients;  // Null if its values are taken as they are.
  bool is_expanded;
};

// `patch` is the line that is read, with its channels.
void fill_line(const InstructionSet& isa, const Window& window, const Origin& origin, Patch patch,
               int pitch, float* line) {
  const WindowAxis& along = window.axis(2);
  const Layout& layout = origin.layout;
  // Fills `count` slots, which lie `step` apart, with the stored elements from `w` on.
  const auto fill_run = [&](int slot, int step, int count, int w) {
    patch.w = {w, count};
    const Rows target{line + int64_t{slot} * pitch, count, patch.c.count, int64_t{step} * pitch};
    // The next line comes next. Where there is none, the next tile continues this one.
    const int64_t ahead = window.axis(1).slots > 1 ? layout.h : count * layout.w;
    if (w == kZeroPadding) {
      clear(target.values, count, patch.c.count, target.pitch);
    } else if (origin.coefficients == nullptr) {
      isa.load(patch.block(layout, target.pitch, ahead),
               element_at(origin.data, layout.dtype, patch.offset(layout)), target.values);
    } else {
      isa.normalize(patch.read(isa, origin.data, layout, target, ahead),
                    origin.coefficients->at(patch), target);
    }
  };
  const int step = origin.is_expanded ? along.axis.expansion() : 1;
  for (int slot = 0, count = 1; slot < along.slots; slot += count) {
    const int w = along.source(slot);
    count = slot == window.inside().first ? std::max(window.inside().count, 1) : 1;
    if (step == 1) {
      fill_run(slot, 1, count, w);
      continue;
    }
    for (int i = 0; i < std::min(step, count); ++i) {
      fill_run(slot + i, step, ceil_div(count - i, step), stored_index(along.axis, w + i));
    }
  }
}

}  // namespace

Filler::Filler(const std::vector<Source>& sources, const Window& largest, int channels,
               ScratchLayout& layout)
    : sources_(sources) {
  // The sources are read one after another, so their buffers lie in the same place.
  const ScratchLayout start = layout;
  const Patch line{0, 0, 0, {0, largest.axis(2).used_slots}, {0, channels}, true};
  for (const Source& source : sources) {
    ScratchLayout own = start;
    buffers_.push_back(source.is_normed ? Coefficients::add_buffers(source.problem, line, own)
                                        : Coefficients::Buffers{});
    layout.bytes = std::max(layout.bytes, own.bytes);
  }
}

void Filler::fill(const Method& method, const Window& window, const Arrays& arrays, Range channels,
                  int pitch, float* buffer, std::byte* scratch) const {
  const Problem& problem = method.problem;
  const Extents slots = window.extents();
  const Origin history{arrays.operands.history, problem.history, nullptr, false};

  // `part` is some of the joined channels, of which the source has those from `start` on.
  const auto fill_part = [&](const Origin& source, int start, Range part) {
    for_each_line(slots, [&](int n, int d_slot, int h_slot) {
      float* line =
          buffer + slots.index(n, d_slot, h_slot, 0) * pitch + part.first - channels.first;
      const int d = window.axis(0).source(d_slot);
      Patch patch{window.samples().first + n, d, window.axis(1).source(h_slot), {}, part, true};
      const bool in_history = d < problem.history_frames;
      if (!in_history) {
        patch.d = stored_index(window.axis(0).axis, d - problem.history_frames);
        patch.h = stored_index(window.axis(1).axis, patch.h);
        patch.c.first -= start;
      }
      if (patch.d == kZeroPadding || patch.h == kZeroPadding) {
        return clear(line, slots[3], part.count, pitch);
      }
      fill_line(*method.isa, window, in_history ? history : source, patch, pitch, line);
    });
  };

  int start = 0;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const auto& [norm, is_normed] = sources_[index];
    const NormOperands& operands = arrays.sources[index];
    Coefficients coefficients(*method.isa, norm, operands, buffers_[index], scratch);
    const Origin source{operands.input, norm.input, is_normed ? &coefficients : nullptr, true};
    const int first = std::max(channels.first, start);
    const int count = std::min(channels.first + channels.count, start + norm.channels) - first;
    for_each_block(count, channels_per_pass(norm.input, count),
                   [&](Range part) { fill_part(source, start, {first + part.first, part.count}); });
    start += norm.channels;
  }
  if (pitch > channels.count) {
    clear(buffer + channels.count, slots.product(), pitch - channels.count, pitch);
  }
}

}  // namespace voxconv::cpu
