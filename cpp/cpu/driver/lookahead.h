// What a thread will read and write after an item's products, which leave the memory bus idle.
// The micro-kernel fetches it meanwhile. On 32 channels, that saves a tenth of the time.
#pragma once

#include "cpu/driver/summation.h"

namespace voxconv::cpu {

class Lookahead {
 public:
  // For the epilogue of `item`, and the window of `next`.
  Lookahead(const Summation& summation, const Arrays& arrays, const Item& item, const Tile& next);
  Lookahead(const Lookahead&) = delete;

  Wanted* wanted() { return &wanted_; }

 private:
  static constexpr int kMaxRuns = 256;

  void add_window(const Summation& summation, const Arrays& arrays, const Tile& tile);
  void add_outputs(const Summation& summation, const Operands& operands, const Tile& tile);
  void add(const void* data, const Layout& layout, int channels, const Patch& line);

  Run runs_[kMaxRuns];
  Wanted wanted_{runs_, runs_};
};

}  // namespace voxconv::cpu
