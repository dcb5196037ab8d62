#include "cpu/driver/method.h"

#include <stdexcept>

namespace voxconv::cpu {

AxisMethod::AxisMethod(const Axis& axis, int outputs, bool doubled, const InstructionSet& isa)
    : axis(axis), outputs(outputs), doubled(doubled), taps(axis.filter) {
  for (int index = 0; index < kWinogradCount; ++index) {
    const Winograd& candidate = kWinograd[index];
    const bool reads_alike = candidate.doubled == doubled &&
                             (!doubled || (axis.upsample == 2 && axis.mode != PadMode::kReflect &&
                                           candidate.odd_padding == (axis.pad % 2 != 0)));
    if (axis.filter == candidate.weight.columns && axis.dilation == 1 &&
        axis.stride == candidate.stride && outputs == candidate.output.rows && reads_alike) {
      inputs = candidate.input.columns;
      points = candidate.input.rows;
      taps = 1;
      algorithm = &candidate;
      transforms = &isa.winograd[index];
    }
  }
  if ((outputs != 1 || doubled) && transforms == nullptr) {
    throw std::invalid_argument("no Winograd algorithm fits this axis");
  }
}

Method::Method(const Problem& problem, const InstructionSet& isa, Lanes lanes,
               const std::array<int, 3>& winograd, const std::array<bool, 3>& doubled, int channels,
               int vectors, int fold)
    : problem(problem),
      isa(&isa),
      lanes(lanes),
      axes{{{problem.d, winograd[0], doubled[0], isa},
            {problem.h, winograd[1], doubled[1], isa},
            {problem.w, winograd[2], doubled[2], isa}}},
      channels(channels),
      vectors(vectors),
      fold(fold) {
  const int all_channels = problem.group_in_channels();
  if (channels < 1 || channels > all_channels || vectors < 1 || vectors > isa.tile.max_vectors) {
    throw std::invalid_argument("a block of channels or a panel has an impossible size");
  }
  if (channels < all_channels && padded(channels) != channels) {
    throw std::invalid_argument("dot products need blocks of whole vectors");
  }
  if ((depthwise() && all_channels != 1) || (lanes != Lanes::kFilters && points() > 1)) {
    throw std::invalid_argument("this micro-kernel cannot run the problem");
  }
  if (lanes == Lanes::kSmallGroups &&
      (problem.group_out_channels() != all_channels || isa.tile.lanes % all_channels != 0 ||
       channels != vectors || channels != std::min(all_channels, isa.tile.max_vectors))) {
    throw std::invalid_argument("these groups do not fill a vector evenly");
  }
  const Axis& w = problem.w;
  const bool can_slide = lanes == Lanes::kFilters && vectors == 1 && axes[2].outputs == 1 &&
                         (w.filter == 3 || w.filter == 5) && w.stride == 1 && w.dilation == 1;
  if (fold != 0 && (!can_slide || 4 % fold != 0 || channels % fold != 0 ||
                    all_channels % fold != 0 || fold * set_size() > isa.tile.lanes)) {
    throw std::invalid_argument("this panel cannot slide");
  }
  if (problem.history_frames > 0 && doubled != std::array<bool, 3>{}) {
    throw std::invalid_argument("a history is not stored as an upsampled input is");
  }
}

Method Method::direct(const Problem& other, int block_channels) const {
  return {other, *isa, lanes, {1, 1, 1}, {}, block_channels, vectors, 0};
}

Filters Method::filters(int set, Range panels) const {
  const int first = panels.first * panel_width();
  const int count = std::min(panels.count * panel_width(), set_size() - first);
  if (depthwise()) {
    return {first * sets() + set, count, sets()};
  }
  return {set * set_size() + first, count, 1};
}

}  // namespace voxconv::cpu
