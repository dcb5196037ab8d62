// The moments of several sets of values, merged patch by patch in double precision.
#pragma once

#include "cpu/driver/scratch.h"
#include "cpu/norm/patch.h"

namespace voxconv::cpu {

struct Moment {
  double mean;
  double squares;  // About the mean.
};

class Moments {
 public:
  struct Buffers {
    Buffers() = default;
    Buffers(int sets, ScratchLayout& layout)
        : totals(layout.add<Moment>(sets)), means(layout.add(sets)), squares(layout.add(sets)) {}

    Buffer<Moment> totals;
    Buffer<float> means, squares;
  };

  Moments(const Measure& measure, int sets, const Buffers& buffers, std::byte* scratch)
      : totals(buffers.totals.in(scratch)),
        means(buffers.means.in(scratch)),
        factors(buffers.squares.in(scratch)),
        measure_(measure),
        sets_(sets) {
    std::fill_n(totals, sets, Moment{});
  }

  // A set is a position or a channel, as the measure says, so each row or each column adds to one.
  void add(const InstructionSet& isa, const Patch& patch, const Rows& rows) {
    const bool by_row = patch.channels_last == measure_.is_per_position();
    float* squares = factors;
    (by_row ? isa.row_moments : isa.column_moments)(rows, measure_.is_centred(), means, squares);
    const double added = by_row ? rows.length : rows.count;
    const Merger<double> merge(count, added);
    for (int set = 0; set < sets_; ++set) {
      merge(totals[set].mean, totals[set].squares, means[set], squares[set]);
    }
    count += added;
  }

  // Fills `means` and `factors`.
  void finish() {
    for (int set = 0; set < sets_; ++set) {
      means[set] = static_cast<float>(totals[set].mean);
      factors[set] = static_cast<float>(norm_factor(measure_, count, totals[set].squares));
    }
  }

  double count = 0;
  Moment* const totals;
  float* const means;
  float* const factors;

 private:
  const Measure measure_;
  const int sets_;
};

}  // namespace voxconv::cpu
