#include "cpu/norm/coefficients.h"

namespace voxconv::cpu {
namespace {

// What leaves a value as it is, for an absent mean, factor, scale and shift.
constexpr float kNeutral[] = {0.0f, 1.0f, 1.0f, -0.0f};

// A range of the input along one axis, and the elements of a repeated operand that serve it.
struct Side {
  Side(Range range, int repeat, int64_t step) : repeat(repeat), step(step) {
    if (step != 0) {
      const int first = range.first / repeat;
      offset = first * step;
      distinct = (range.first + range.count - 1) / repeat - first + 1;
    }
    if (distinct > 1) {
      count = range.count;
      skipped = range.first % repeat;
    }
  }

  // Calls copy(element, first, end) for the part of the range that each serves, the last first.
  template <class Copy>
  void spread(Copy copy) const {
    for (int64_t element = distinct - 1; element >= 0 && repeat > 1 && distinct > 1; --element) {
      copy(element, std::max<int64_t>(element * repeat - skipped, 0),
           std::min<int64_t>((element + 1) * repeat - skipped, count));
    }
  }

  int repeat;
  int64_t step;
  int64_t offset = 0;
  int distinct = 1;
  int count = 1;    // In the buffer.
  int skipped = 0;  // Repeats of the first element that lie before the range.
};

}  // namespace

Coefficients::Buffers Coefficients::add_buffers(const NormProblem& problem, const Patch& largest,
                                                ScratchLayout& layout) {
  const auto add = [&](const Repeated& operand) {
    const int64_t positions = operand.layout.w == 0 ? 1 : largest.w.count;
    return layout.add(positions * (operand.layout.c == 0 ? 1 : largest.c.count));
  };
  return {add(problem.mean), add(problem.factor), add(problem.scale), add(problem.shift)};
}

const Normalization& Coefficients::at(const Patch& patch) {
  // Most depend on the sample and the channels alone, and this test divides nothing.
  const auto varies = [&](int64_t Layout::* step) {
    return (problem_.mean.layout.*step | problem_.factor.layout.*step |
            problem_.scale.layout.*step | problem_.shift.layout.*step) != 0;
  };
  const Patch& before = last_patch_;
  if (patch.n != before.n || patch.c.first != before.c.first || patch.c.count != before.c.count ||
      (patch.d != before.d && varies(&Layout::d)) || varies(&Layout::h) || varies(&Layout::w)) {
    last_patch_ = patch;
    last_ = {load(0, problem_.mean, operands_.mean, patch),
             load(1, problem_.factor, operands_.factor, patch),
             load(2, problem_.scale, operands_.scale, patch),
             load(3, problem_.shift, operands_.shift, patch),
             {nullptr},
             problem_.activation,
             problem_.slope};
  }
  return last_;
}

Coefficient Coefficients::load(int index, const Repeated& operand, const void* data,
                               const Patch& patch) {
  if (data == nullptr) {
    return {&kNeutral[index]};
  }
  const Layout& layout = operand.layout;
  const Side w(patch.w, operand.w, layout.w), c(patch.c, operand.c, layout.c);
  const Side& rows = patch.channels_last ? w : c;
  const Side& columns = patch.channels_last ? c : w;
  const int64_t offset = operand.line_offset(patch.n, patch.d, patch.h) + w.offset + c.offset;
  const int64_t pitch = columns.count;
  float* buffer = buffers_[index].in(scratch_);

  const std::array<int64_t, 5> wanted{offset, w.count, w.skipped, c.count, c.skipped};
  if (wanted != held_[index]) {
    held_[index] = wanted;
    isa_.load({layout.dtype, rows.distinct, columns.distinct, rows.step, columns.step, pitch, 0},
              element_at(data, layout.dtype, offset), buffer);
    for (float* row = buffer; row < buffer + rows.distinct * pitch; row += pitch) {
      columns.spread([&](int64_t element, int64_t first, int64_t end) {
        std::fill(row + first, row + end, float{row[element]});
      });
    }
    rows.spread([&](int64_t element, int64_t first, int64_t end) {
      for (int64_t row = std::max(first, element + 1); row < end; ++row) {
        std::copy_n(buffer + element * pitch, pitch, buffer + row * pitch);
      }
    });
  }
  return {buffer, rows.count > 1 ? pitch : 0, columns.count > 1};
}

}  // namespace voxconv::cpu
