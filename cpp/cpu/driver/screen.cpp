#include "cpu/driver/screen.h"

namespace voxconv::cpu {
namespace {

constexpr int kFractionBits = 23;
constexpr int32_t kInfinity = 0x7f800000;
constexpr uint8_t kNan = 255;

// Zero has 0, and a subnormal 1. An infinity counts as the largest float.
uint8_t exponent_of(int32_t magnitude) {
  const int exponent = std::clamp(magnitude >> kFractionBits, int{magnitude != 0}, kNan - 1);
  return magnitude > kInfinity ? kNan : static_cast<uint8_t>(exponent);
}

// The window's slots along one axis, of which an output's sum is made.
struct Slots {
  int first, count, step;
};

Slots slots_under(const AxisMethod& along, const WindowAxis& window, int output) {
  if (along.algorithm == nullptr) {
    return {output * window.output_step, along.taps, window.tap_step};
  }
  const Matrix &in = along.algorithm->input, &out = along.algorithm->output;
  int first = in.columns, last = 0;
  for (int point = 0; point < in.rows; ++point) {
    for (int column = 0; column < in.columns; ++column) {
      if (out.at[output % out.rows][point] != 0 && in.at[point][column] != 0) {
        first = std::min(first, column);
        last = std::max(last, column);
      }
    }
  }
  return {output / out.rows * along.tile_step() + first, last - first + 1, 1};
}

}  // namespace

Screen::Screen(const Method& method, const Tile& largest, ScratchLayout& layout) {
  const Extents slots = Window(method, largest).extents(), outputs = largest.extents();
  magnitudes_ = layout.add<int32_t>(round_up(slots.product(), kLineFloats));
  Extents most;  // On a doubled axis, the outputs outnumber the slots.
  std::ranges::transform(slots, outputs, most.begin(), std::ranges::max);
  for (auto& pair : exponents_) {
    for (Buffer<uint8_t>& buffer : pair) {
      buffer = layout.add<uint8_t>(most.product());
    }
  }
  positions_ = layout.add<int32_t>(outputs.product());
  is_wide_ = layout.add<uint8_t>(outputs.product());
}

Screen::Exponents Screen::exponents_under(const Method& method, const Tile& tile,
                                          std::byte* scratch) const {
  const Window window(method, tile);
  const auto buffers = [&](int turn, const Extents& extents) {
    return Exponents{extents, exponents_[turn % 2][0].in(scratch),
                     exponents_[turn % 2][1].in(scratch)};
  };
  Exponents from = buffers(0, window.extents());
  const int64_t voxels = from.extents.product();
  std::transform(magnitudes(scratch), magnitudes(scratch) + voxels, from.most, exponent_of);
  std::replace_copy(from.most, from.most + voxels, from.least, uint8_t{0}, kNan);

  for (int axis = 0; axis < 3; ++axis) {
    const int64_t outputs = tile.extents()[axis + 1], run = from.extents.product(axis + 2);
    const Exponents to = buffers(axis + 1, from.extents.with(axis + 1, outputs));
    std::fill_n(to.least, to.extents.product(), kNan);
    std::fill_n(to.most, to.extents.product(), 0);
    const int64_t lines = from.extents.product(0, axis + 1), slots = from.extents[axis + 1];
    for (int output = 0; output < outputs; ++output) {
      const auto [first, count, step] = slots_under(method.axes[axis], window.axis(axis), output);
      for (int64_t line = 0; line < lines; ++line) {
        uint8_t* least = to.least + (line * outputs + output) * run;
        uint8_t* most = to.most + (line * outputs + output) * run;
        for (int i = 0; i < count; ++i) {
          const int64_t source = (line * slots + first + i * step) * run;
          std::transform(least, least + run, from.least + source, least, std::ranges::min);
          std::transform(most, most + run, from.most + source, most, std::ranges::max);
        }
      }
    }
    from = to;
  }
  return from;
}

Screen::Suspects Screen::find(const Method& method, const Tile& tile, const Sums& sums,
                              std::byte* scratch) const {
  const InstructionSet& isa = *method.isa;
  const int64_t voxels = Window(method, tile).extents().product();
  const Spread spread = isa.find_spread(magnitudes(scratch), voxels);
  const bool all_finite = isa.all_finite(sums.values, sums.extents.product() * sums.pitch);
  if (all_finite && exponent_of(spread.most) - exponent_of(spread.least) <= kWidestSpread) {
    return {};
  }

  // With 2 outputs a tile, a sum is made only of the voxels under its filter. So a NaN is right.
  const bool keeps_nan =
      std::ranges::all_of(method.axes, [](const AxisMethod& along) { return along.outputs <= 2; });
  const Exponents under = exponents_under(method, tile, scratch);
  int32_t* positions = positions_.in(scratch);
  uint8_t* is_wide = is_wide_.in(scratch);
  size_t count = 0;
  int32_t position = 0;
  for_each_line(under.extents, [&](int n, int z, int p) {
    const float* values = sums.line(n, z, p);
    for (int q = 0; q < tile.q.count; ++q, ++position, values += sums.pitch) {
      if (under.most[position] == kNan && keeps_nan) {
        continue;
      }
      is_wide[count] = under.most[position] - under.least[position] > kWidestSpread;
      if (is_wide[count] || !(all_finite || isa.all_finite(values, sums.pitch))) {
        positions[count++] = position;
      }
    }
  });
  return {{positions, count}, is_wide};
}

}  // namespace voxconv::cpu
