// The points of Winograd's first and last tiles in depth that need no products.
//
// Where padding repeats a frame, the difference of two copies is zero: half the points of a causal
// video's first tile are. Where the outputs end within a tile, no output reads its last point.
// Video models have few frames, so that is up to half of their work. To skip it changes no bit.
#pragma once

#include "cpu/driver/window.h"

namespace voxconv::cpu {

// For each point, the window's tiles that need it.
using BusyTiles = std::array<Range, kMaxPoints>;

BusyTiles find_busy_tiles(const AxisMethod& along, const WindowAxis& window, int outputs);

}  // namespace voxconv::cpu
