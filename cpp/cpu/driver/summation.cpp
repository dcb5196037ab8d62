#include "cpu/driver/summation.h"

#include <limits>
#include <stdexcept>
#include <string>

namespace voxconv::cpu {
namespace {

// An odd number of cache lines, so that a transform's arrays never compete for one set of a cache.
int64_t point_step(const Extents& extents, int pitch) {
  return (ceil_div<int64_t>(extents.product() * pitch, kLineFloats) | 1) * kLineFloats;
}

}  // namespace

// The convolution that is left, at one point of the axes that have been transformed so far.
struct Summation::Stage {
  Extents input_extents;
  Extents sums_extents;
  const float* inputs = nullptr;
  float* sums = nullptr;
  int point = 0;
  bool accumulate = false;
};

// What holds for one block of channels.
struct Summation::Pass {
  std::byte* scratch;
  int panels;
  int input_pitch;
  int sums_pitch;
  const float* weights = nullptr;
  int64_t panel_step = 0;
  int64_t point_floats = 0;
  int steps = 0;
};

Summation::Summation(const Method& method, const Item& largest, bool packs_as_it_goes,
                     ScratchLayout& layout)
    : method_(method),
      packer_(method_, layout),
      reads_in_place_(Window(method_, largest.tile).fits_in_place()) {
  const int input_pitch = window_pitch(method.channels, largest.panels.count);
  const int sums_pitch = method.sums_pitch(largest.panels.count);
  Stage stage{Window(method_, largest.tile).extents(), sums_extents(largest.tile)};
  const int64_t window_floats = stage.input_extents.product() * input_pitch;
  if (window_floats > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the cpu back end cannot hold the input under a filter of " +
                                std::to_string(method.problem.taps()) + " taps in 8 GiB.");
  }
  window_ = layout.add(window_floats);
  for (int axis = 0; axis < 3; ++axis) {
    if (const int points = method.axes[axis].points; points > 1) {
      stage = after_transform(stage, axis);
      point_inputs_[axis] = layout.add(points * point_step(stage.input_extents, input_pitch));
      point_sums_[axis] = layout.add(points * point_step(stage.sums_extents, sums_pitch));
    }
  }
  corners_ = layout.add<int32_t>(stage.sums_extents.product());
  offsets_ = layout.add<int32_t>(method.taps() * method.channels);
  if (packs_as_it_goes) {
    weights_ =
        layout.add(largest.panels.count * method.points() * method.point_floats(method.channels));
  }
}

Extents Summation::sums_extents(const Tile& tile) const {
  Extents extents = tile.extents();
  for (int axis = 0; axis < 3; ++axis) {
    extents[axis + 1] = round_up(extents[axis + 1], method_.axes[axis].outputs);
  }
  return extents;
}

int Summation::window_pitch(int channels, int panels) const {
  return method_.depthwise() ? method_.sums_pitch(panels)
                             : static_cast<int>(method_.padded(channels));
}

Summation::Stage Summation::after_transform(const Stage& stage, int axis) const {
  const AxisMethod& along = method_.axes[axis];
  if (along.transforms == nullptr) {
    return stage;
  }
  const int64_t tiles = stage.sums_extents[axis + 1] / along.outputs;
  return {stage.input_extents.with(axis + 1, tiles), stage.sums_extents.with(axis + 1, tiles)};
}

void Summation::sum(const Operands& operands, const float* packed, const Item& item, float* sums,
                    std::byte* scratch) const {
  const Window window(method_, item.tile);
  Stage whole{window.extents(), sums_extents(item.tile), window_.in(scratch), sums};
  const Stage innermost = after_transform(after_transform(after_transform(whole, 0), 1), 2);
  const int all_channels = method_.problem.group_in_channels();
  const Range panels = item.panels;
  const int sums_pitch = method_.sums_pitch(panels.count);
  if (method_.lanes == Lanes::kChannels) {
    // Dot products write single floats, but the epilogue reads whole vectors.
    std::fill_n(sums, whole.sums_extents.product() * sums_pitch, 0.0f);
  }

  Pass pass{};
  for_each_block(all_channels, method_.channels, [&](Range channels) {
    if (channels.first == 0 || channels.count < method_.channels) {
      pass = {scratch, panels.count, window_pitch(channels.count, panels.count), sums_pitch};
      pass.point_floats = method_.point_floats(channels.count);
      index_window(window, innermost, channels.count, pass);
    }
    if (packed != nullptr) {
      pass.weights = packed + packer_.offset(item.set, panels.first, channels.first);
      pass.panel_step = packer_.offset(0, 1, 0);
    } else {
      pass.weights = weights_.in(scratch);
      pass.panel_step = method_.points() * pass.point_floats;
      for (int panel = 0; panel < panels.count; ++panel) {
        packer_.pack(operands.weight, method_.filters(item.set, {panels.first + panel, 1}),
                     channels, weights_.in(scratch) + panel * pass.panel_step, scratch);
      }
    }
    const Range inputs =
        method_.depthwise()
            ? Range{panels.first * method_.panel_width(), method_.filters(item.set, panels).count}
            : Range{item.set * all_channels + channels.first, channels.count};
    if (reads_in_place_) {
      whole.inputs = window.in_place(operands, inputs.first);
    } else {
      window.fill(operands, inputs, pass.input_pitch, window_.in(scratch));
    }
    whole.accumulate = channels.first > 0;
    descend(pass, 0, whole);
  });
}

// Writes where each position's inputs start, and each step's distance from there.
void Summation::index_window(const Window& window, const Stage& innermost, int channels,
                             Pass& pass) const {
  const auto floats_to = [&](int64_t n, int64_t d, int64_t h, int64_t w) {
    return static_cast<int32_t>(reads_in_place_
                                    ? method_.problem.input.offset(n, d, h, w)
                                    : innermost.input_extents.index(n, d, h, w) * pass.input_pitch);
  };
  int64_t step[3];
  for (int axis = 0; axis < 3; ++axis) {
    step[axis] = method_.axes[axis].transforms == nullptr ? window.axis(axis).output_step : 1;
  }
  int32_t* corner = corners_.in(pass.scratch);
  for_each_line(innermost.sums_extents, [&](int n, int z, int p) {
    for (int q = 0; q < innermost.sums_extents[3]; ++q) {
      *corner++ = floats_to(n, z * step[0], p * step[1], q * step[2]);
    }
  });

  const Extents taps{{1, method_.axes[0].taps, method_.axes[1].taps, method_.axes[2].taps}};
  int32_t* offsets = offsets_.in(pass.scratch);
  for_each_block(channels, method_.chunk(), [&](Range chunk) {
    const int steps = method_.lanes == Lanes::kChannels ? 1 : chunk.count;
    for_each_line(taps, [&](int, int t, int r) {
      for (int s = 0; s < taps[3]; ++s) {
        const int32_t tap = floats_to(0, t * window.axis(0).tap_step, r * window.axis(1).tap_step,
                                      s * window.axis(2).tap_step);
        for (int c = 0; c < steps; ++c) {
          offsets[pass.steps++] = tap + chunk.first + c;
        }
      }
    });
  });
}

void Summation::descend(const Pass& pass, int axis, const Stage& stage) const {
  if (axis == 3) {
    return multiply(pass, stage);
  }
  const AxisMethod& along = method_.axes[axis];
  if (along.transforms == nullptr) {
    return descend(pass, axis + 1, stage);
  }

  // Seen along this axis, an array is [line][slot][floats].
  Stage inner = after_transform(stage, axis);
  const int64_t lines = stage.input_extents.product(0, axis + 1);
  const int64_t tiles = inner.sums_extents[axis + 1];
  const int64_t in_floats = stage.input_extents.product(axis + 2) * pass.input_pitch;
  const int64_t in_step = point_step(inner.input_extents, pass.input_pitch);
  float* inputs = point_inputs_[axis].in(pass.scratch);
  along.transforms->input({
      .source = stage.inputs,
      .target = inputs,
      .column_step = in_floats,
      .row_step = in_step,
      .floats = in_floats,
      .inner = {tiles, along.outputs * along.axis.stride * in_floats, in_floats},
      .outer = {lines, stage.input_extents[axis + 1] * in_floats, tiles * in_floats},
  });

  const int64_t out_floats = stage.sums_extents.product(axis + 2) * pass.sums_pitch;
  const int64_t out_step = point_step(inner.sums_extents, pass.sums_pitch);
  float* sums = point_sums_[axis].in(pass.scratch);
  for (int point = 0; point < along.points; ++point) {
    inner.inputs = inputs + point * in_step;
    inner.sums = sums + point * out_step;
    inner.point = stage.point * along.points + point;
    descend(pass, axis + 1, inner);
  }

  along.transforms->output({
      .source = sums,
      .target = stage.sums,
      .column_step = out_step,
      .row_step = out_floats,
      .floats = out_floats,
      .inner = {inner.sums_extents.product(0, axis + 2), out_floats, along.outputs * out_floats},
      .outer = {1, 0, 0},
      .accumulate = stage.accumulate,
  });
}

void Summation::multiply(const Pass& pass, const Stage& stage) const {
  const int width = method_.panel_width();
  const float* weights = pass.weights + stage.point * pass.point_floats;
  const float* next_point =
      stage.point + 1 < method_.points() ? weights + pass.point_floats : pass.weights;
  for (int panel = 0; panel < pass.panels; ++panel) {
    method_.isa->multiply[static_cast<int>(method_.lanes)]({
        .window = stage.inputs + (method_.depthwise() ? panel * width : 0),
        .corners = corners_.in(pass.scratch),
        .positions = static_cast<int>(stage.sums_extents.product()),
        .offsets = offsets_.in(pass.scratch),
        .steps = pass.steps,
        .panel = weights + panel * pass.panel_step,
        .next_panel =
            panel + 1 < pass.panels ? weights + (panel + 1) * pass.panel_step : next_point,
        .vectors = method_.vectors,
        .sums = stage.sums + panel * width,
        .pitch = pass.sums_pitch,
        .accumulate = stage.accumulate,
    });
  }
}

}  // namespace voxconv::cpu
