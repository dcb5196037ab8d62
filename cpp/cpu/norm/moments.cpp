#include "cpu/norm/moments.h"

#include <functional>

namespace voxconv::cpu {

Moments::Buffers::Buffers(int sets, ScratchLayout& layout)
    : means(layout.add<double>(sets)),
      squares(layout.add<double>(sets)),
      centres(layout.add(round_up(sets, kLineFloats))),
      patch_sums(layout.add(round_up(sets, kLineFloats))),
      patch_squares(layout.add(round_up(sets, kLineFloats))) {}

Moments::Moments(const Measure& measure, int sets, const Buffers& buffers, std::byte* scratch)
    : measure_(measure),
      sets_(sets),
      means_(buffers.means.in(scratch)),
      squares_(buffers.squares.in(scratch)),
      centres_(buffers.centres.in(scratch)),
      patch_sums_(buffers.patch_sums.in(scratch)),
      patch_squares_(buffers.patch_squares.in(scratch)) {
  std::fill_n(means_, sets, 0.0);
  std::fill_n(squares_, sets, 0.0);
  std::fill_n(centres_, round_up(sets, kLineFloats), 0.0f);
}

void Moments::add(const InstructionSet& isa, const Patch& patch, const Rows& rows) {
  const bool by_row = patch.channels_last == measure_.is_per_position();
  const auto sum_distances = by_row ? isa.row_distances : isa.column_distances;
  const double added = by_row ? rows.length : rows.count;
  const double share = 1 / added;
  sum_distances(rows, centres_, patch_sums_, patch_squares_);
  if (!measure_.is_centred()) {
    std::transform(squares_, squares_ + sets_, patch_squares_, squares_, std::plus<>());
    count_ += added;
    return;
  }
  if (count_ == 0) {
    std::transform(patch_sums_, patch_sums_ + sets_, centres_,
                   [&](float sum) { return static_cast<float>(sum * share); });
    sum_distances(rows, centres_, patch_sums_, patch_squares_);
  }
  const Merger<double> merge(count_, added);
  for (int set = 0; set < sets_; ++set) {
    const double offset = patch_sums_[set] * share;
    const double own_squares = patch_squares_[set] - offset * patch_sums_[set];
    merge(means_[set], squares_[set], centres_[set] + offset, own_squares < 0 ? 0 : own_squares);
    centres_[set] = static_cast<float>(means_[set]);
  }
  count_ += added;
}

std::pair<const float*, const float*> Moments::finish() {
  for (int set = 0; set < sets_; ++set) {
    patch_sums_[set] = static_cast<float>(norm_factor(measure_, count_, squares_[set]));
  }
  return {centres_, patch_sums_};
}

}  // namespace voxconv::cpu
