#include "cpu/driver/convolution.h"

#include <cmath>
#include <stdexcept>

#include "cpu/driver/lookahead.h"
#include "cpu/driver/parallel.h"
#include "cpu/driver/watch.h"

namespace voxconv::cpu {
namespace {

Item largest_item(const Method& method, const Blocking& blocking) {
  if (std::min({std::ranges::min(blocking.tile), blocking.panels, blocking.threads}) < 1) {
    throw std::invalid_argument("a block is empty, or there is no thread");
  }
  Range ranges[3];
  for (int axis = 0; axis < 3; ++axis) {
    const AxisMethod& along = method.axes[axis];
    const int size = blocking.tile[axis + 1];
    // Winograd's tiles lie on one grid, so that the blocking cannot change how a sum is rounded.
    if (size < along.axis.output && size % along.outputs != 0) {
      throw std::invalid_argument("a tile cuts through one of Winograd's");
    }
    ranges[axis] = {0, std::min(size, along.axis.output)};
  }
  const Range samples{0, std::min(blocking.tile[0], method.problem.batch)};
  return {{samples, ranges[0], ranges[1], ranges[2]}, 0, {0, blocking.panels}};
}

}  // namespace

Convolution::Convolution(const Method& method, const std::vector<Source>& sources,
                         const Interleaving& interleaving, const Blocking& blocking)
    : blocking_(blocking),
      summation_(method, sources, interleaving, largest_item(method, blocking),
                 !blocking.packs_whole, layout_),
      epilogue_(method.sums_pitch(blocking.panels), layout_) {
  const Item largest = largest_item(method, blocking);
  const int pitch = method.sums_pitch(blocking.panels);
  // By the time that sums are redone, the buffers that made them are free.
  ScratchLayout redoing;
  if (method.points() > 1) {
    const Method direct = method.direct(method.problem, std::min(method.channels, method.chunk()));
    direct_.emplace(direct, sources, interleaving, largest, true, redoing);
    direct_sums_ = redoing.add(largest.tile.extents().product() * pitch);
  }
  layout_.bytes = std::max(layout_.bytes, redoing.bytes);
  if (direct_) {
    screen_.emplace(method, largest.tile, layout_);
  }
  sums_ =
      layout_.add(interleaving.places() * summation_.sums_extents(largest.tile).product() * pitch);
  blocking_.threads = static_cast<int>(std::min<int64_t>(blocking.threads, items()));
}

int64_t Convolution::packed_floats() const {
  return summation_.packed_floats();
}

int64_t Convolution::workspace_bytes() const {
  return blocking_.threads * layout_.bytes +
         blocking_.packs_whole * packed_floats() * sizeof(float);
}

int64_t Convolution::items() const {
  const Problem& problem = method().problem;
  const auto [n, z, p, q] = blocking_.tile;
  return int64_t{method().sets()} * ceil_div(method().panels_per_set(), blocking_.panels) *
         ceil_div(problem.batch, n) * ceil_div(problem.d.output, z) *
         ceil_div(problem.h.output, p) * ceil_div(problem.w.output, q);
}

// Neighbouring items share as much input as they can: all of it, then the overlap in depth.
Item Convolution::item_at(int64_t index) const {
  const Problem& problem = method().problem;
  Item item;
  item.set = take_block(index, method().sets(), 1).first;
  item.panels = take_block(index, method().panels_per_set(), blocking_.panels);
  item.tile.q = take_block(index, problem.w.output, blocking_.tile[3]);
  item.tile.p = take_block(index, problem.h.output, blocking_.tile[2]);
  item.tile.z = take_block(index, problem.d.output, blocking_.tile[1]);
  item.tile.n = take_block(index, problem.batch, blocking_.tile[0]);
  return item;
}

void Convolution::pack(const void* weight, float* packed) const {
  pack(weight, packed, Scratch(blocking_.threads * layout_.bytes, blocking_.threads).data(), false);
}

void Convolution::pack(const void* weight, float* packed, std::byte* scratch,
                       bool on_openmp) const {
  constexpr int64_t kFloatsPerThread = 1 << 16;  // Fewer do not pay for waking one.
  const int all_channels = method().problem.group_in_channels();
  const int64_t blocks = int64_t{method().sets()} * method().panels_per_set() *
                         ceil_div(all_channels, method().channels);
  const auto threads =
      std::clamp<int64_t>(packed_floats() / kFloatsPerThread, 1, blocking_.threads);
  parallel_for(blocks, static_cast<int>(threads), on_openmp, [&](int thread, int64_t index) {
    const Range channels = take_block(index, all_channels, method().channels);
    const int panel = take_block(index, method().panels_per_set(), 1).first;
    summation_.pack(weight, static_cast<int>(index), panel, channels, packed,
                    scratch + thread * layout_.bytes);
  });
}

void Convolution::run(const Arrays& arrays, const float* packed, bool on_openmp) const {
  const int64_t thread_bytes = blocking_.threads * layout_.bytes;
  const Scratch scratch(packed == nullptr ? workspace_bytes() : thread_bytes, blocking_.threads);
  if (packed == nullptr && blocking_.packs_whole) {
    float* whole = Buffer<float>{thread_bytes, workspace_bytes() - thread_bytes}.in(scratch.data());
    pack(arrays.operands.weight, whole, scratch.data(), on_openmp);
    packed = whole;
  }
  parallel_for(items(), blocking_.threads, on_openmp, [&](int thread, int64_t index) {
    run_item(arrays, packed, index, scratch.data() + thread * layout_.bytes);
  });
}

void Convolution::run_item(const Arrays& arrays, const float* packed, int64_t index,
                           std::byte* scratch) const {
  const Item item = item_at(index);
  Lookahead lookahead(summation_, arrays, item, item_at((index + 1) % items()).tile);
  const Sums sums{sums_.in(scratch), summation_.sums_extents(item.tile),
                  method().sums_pitch(item.panels.count)};
  int32_t* magnitudes = screen_ ? screen_->magnitudes(scratch) : nullptr;
  summation_.sum(arrays, packed, item, sums.values, magnitudes, lookahead.wanted(), scratch);
  if (Watch::is_cancelled()) {
    return;
  }
  if (screen_) {
    redo(arrays, item, screen_->find(method(), item.tile, sums, scratch), sums, scratch);
  }
  epilogue_.finish(method(), summation_.interleaving(), arrays.operands, item.tile,
                   method().filters(item.set, item.panels), sums, scratch);
}

// Only the sums that are spoilt are replaced, so that no other depends on which item it is in.
void Convolution::redo(const Arrays& arrays, const Item& item, const Screen::Suspects& suspects,
                       const Sums& sums, std::byte* scratch) const {
  if (suspects.positions.empty()) {
    return;
  }
  // The direct sums take a window only as large as the suspects need.
  const Extents extents = item.tile.extents();
  Extents low = extents, high{};
  for (const int32_t position : suspects.positions) {
    const Extents at = extents.coordinates(position);
    std::ranges::transform(low, at, low.begin(), std::ranges::min);
    std::ranges::transform(high, at, high.begin(), std::ranges::max);
  }
  const auto part = [&](Range range, int axis) {
    return Range{range.first + static_cast<int>(low[axis]),
                 static_cast<int>(high[axis] - low[axis] + 1)};
  };
  const Tile box{part(item.tile.n, 0), part(item.tile.z, 1), part(item.tile.p, 2),
                 part(item.tile.q, 3)};
  for (int32_t& position : suspects.positions) {
    const Extents at = extents.coordinates(position);
    position = static_cast<int32_t>(
        box.extents().index(at[0] - low[0], at[1] - low[1], at[2] - low[2], at[3] - low[3]));
  }

  float* direct = direct_sums_.in(scratch);
  Wanted nothing{};
  direct_->sum(arrays, nullptr, {box, item.set, item.panels, suspects.positions}, direct, nullptr,
               &nothing, scratch);
  for (size_t i = 0; i < suspects.positions.size(); ++i, direct += sums.pitch) {
    const Extents at = box.extents().coordinates(suspects.positions[i]);
    float* values = sums.values + sums.pitch * sums.extents.index(at[0] + low[0], at[1] + low[1],
                                                                  at[2] + low[2], at[3] + low[3]);
    const bool is_wide = suspects.is_wide[i];
    std::transform(values, values + sums.pitch, direct, values, [&](float fast, float plain) {
      return std::isfinite(fast) && !is_wide ? fast : plain;
    });
  }
}

}  // namespace voxconv::cpu
