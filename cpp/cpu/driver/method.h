// How a convolution's products are formed and summed. Nothing else affects a result's bits.
#pragma once

#include "cpu/driver/tile.h"
#include "cpu/instruction_set.h"

namespace voxconv::cpu {

// One axis: by one of Winograd's algorithms, or directly, with its taps left to the micro-kernel.
struct AxisMethod {
  // `outputs` is how many are computed together, and 1 for the direct method.
  AxisMethod(const Axis& axis, int outputs, bool doubled, const InstructionSet& isa);

  Axis axis;
  int outputs;
  bool doubled;    // Whether the algorithm is one that reads an upsampled input as it is stored.
  int inputs = 0;  // That one of Winograd's tiles reads.
  int points = 1;
  int taps;
  const Winograd* algorithm = nullptr;
  const InstructionSet::Transforms* transforms = nullptr;

  // From one tile's inputs to the next's.
  int tile_step() const { return doubled ? 1 : outputs * axis.stride; }
};

struct Method {
  // Throws std::invalid_argument if the problem cannot run this way.
  Method(const Problem& problem, const InstructionSet& isa, Lanes lanes,
         const std::array<int, 3>& winograd, const std::array<bool, 3>& doubled, int channels,
         int vectors, int fold);

  // The same panels with every axis direct, for this problem or for one of its phases.
  Method direct(const Problem& other, int block_channels) const;

  int points() const { return axes[0].points * axes[1].points * axes[2].points; }
  int64_t taps() const { return int64_t{axes[0].taps} * axes[1].taps * axes[2].taps; }

  // The output channels form sets that run apart: the groups, or in a depthwise layer, the first
  // filter of every group, then the second. Small groups are all one set. A set is cut into panels.
  int sets() const {
    return depthwise() ? problem.group_out_channels() : by_lanes() ? 1 : problem.groups;
  }
  int set_size() const { return problem.out_channels / sets(); }
  int panel_width() const {
    return (lanes == Lanes::kSmallGroups ? 1 : vectors) *
           (lanes == Lanes::kChannels ? 1 : isa->tile.lanes);
  }
  int panels_per_set() const { return ceil_div(set_size(), panel_width()); }
  Filters filters(int set, Range panels) const;
  int sums_pitch(int panels) const { return round_up(panels * panel_width(), isa->tile.lanes); }

  // A block of channels is summed chunk by chunk, and within a chunk tap by tap.
  int chunk() const { return lanes == Lanes::kChannels ? isa->tile.lanes : kLineFloats; }
  int64_t padded(int64_t count) const {
    return lanes == Lanes::kChannels ? round_up(count, isa->tile.lanes) : count;
  }
  // The weights of one panel, at one point, for so many channels.
  int64_t point_floats(int count) const { return taps() * padded(count) * panel_width(); }
  int64_t point_step(int count) const {
    return points() > 1 ? in_odd_lines(point_floats(count)) : point_floats(count);
  }

  bool depthwise() const { return lanes == Lanes::kGroups; }
  // Whether each lane of a panel has a channel of its own, which the window then holds.
  bool by_lanes() const { return depthwise() || lanes == Lanes::kSmallGroups; }
  // Whether one step of the micro-kernel takes a whole chunk, and not one channel.
  bool steps_by_chunk() const { return lanes == Lanes::kChannels || lanes == Lanes::kSmallGroups; }

  Problem problem;
  const InstructionSet* isa;
  Lanes lanes;
  std::array<AxisMethod, 3> axes;
  int channels;  // In a block, whose sums stay in registers.
  int vectors;
  // Unless it is 0, a panel of one vector slides along W, and so many channels share its lanes.
  int fold;
};

}  // namespace voxconv::cpu
