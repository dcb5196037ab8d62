#include "cpu/driver/epilogue.h"

namespace voxconv::cpu {
namespace {

// Finished and stored together, so that they are still in the L1 cache for the second step.
constexpr int kRunPositions = 32;

}  // namespace

Epilogue::Epilogue(int largest_pitch, ScratchLayout& layout)
    : bias_(layout.add(largest_pitch)), residual_(layout.add(kRunPositions * largest_pitch)) {}

// Each place in depth and height is a problem of its own, on every so many lines of the output.
void Epilogue::finish(const Method& method, const Interleaving& interleaving,
                      const Operands& operands, const Tile& tile, Filters filters, const Sums& sums,
                      std::byte* scratch) const {
  const auto [period_d, period_h, period_w] = interleaving.periods;
  Problem problem = method.problem;
  for (Layout* layout : {&problem.output, &problem.residual}) {
    layout->d *= period_d;
    layout->h *= period_h;
  }
  const auto inside = [](int64_t first, int64_t count, int extent) {
    return Range{static_cast<int>(first), static_cast<int>(std::min(count, extent - first))};
  };
  const auto [depth, height, width] = interleaving.outputs;
  const Range q = inside(int64_t{tile.q.first} * period_w, int64_t{tile.q.count} * period_w, width);
  for (int d = 0; d < interleaving.places(0); ++d) {
    for (int h = 0; h < interleaving.places(1); ++h) {
      const auto moved = [&](const void* data, const Layout& layout) {
        return data == nullptr ? data : element_at(data, layout.dtype, layout.offset(0, d, h, 0));
      };
      Operands own = operands;
      own.residual = moved(operands.residual, method.problem.residual);
      own.output = const_cast<void*>(moved(operands.output, method.problem.output));
      const Tile lines{tile.n, inside(tile.z.first, tile.z.count, ceil_div(depth - d, period_d)),
                       inside(tile.p.first, tile.p.count, ceil_div(height - h, period_h)), q};
      const int64_t first = interleaving.first_sum({d, h, 0}, sums.extents.product());
      const Extents extents = sums.extents.with(3, sums.extents[3] * interleaving.places(2));
      if (lines.z.count > 0 && lines.p.count > 0) {
        finish_lines(*method.isa, problem, own, lines, filters,
                     {sums.values + first * sums.pitch, extents, sums.pitch}, scratch);
      }
    }
  }
}

void Epilogue::finish_lines(const InstructionSet& isa, const Problem& problem,
                            const Operands& operands, const Tile& tile, Filters filters,
                            const Sums& sums, std::byte* scratch) const {
  float* bias = bias_.in(scratch);
  std::fill_n(bias, sums.pitch, 0.0f);
  if (operands.bias != nullptr) {
    const Layout& layout = problem.bias;
    isa.load({layout.dtype, 1, filters.count, 0, layout.c * filters.step, 0, 0},
             element_at(operands.bias, layout.dtype, filters.first * layout.c), bias);
  }
  float* residual = operands.residual == nullptr ? nullptr : residual_.in(scratch);
  if (residual != nullptr && filters.count % isa.tile.lanes != 0) {
    std::fill_n(residual, kRunPositions * sums.pitch, 0.0f);
  }
  const bool only_stores = problem.alpha == 1 && operands.bias == nullptr && residual == nullptr &&
                           problem.activation == Activation::kNone;

  // Whole rows that follow each other everywhere make one line.
  const auto continues = [&](const Layout& layout) { return layout.h == tile.q.count * layout.w; };
  Extents lines = tile.extents();
  if (lines[3] == sums.extents[3] && continues(problem.output) &&
      (residual == nullptr || continues(problem.residual))) {
    lines = lines.with(3, lines.product(2)).with(2, 1);
  }
  const auto length = static_cast<int>(lines[3]);

  const auto finish_run = [&](Range part, int n, int z, int p, Range run) {
    const auto block = [&](const Layout& layout) {
      const int64_t ahead = lines[2] > 1 ? layout.h : run.count * layout.w;
      return Block{layout.dtype, run.count, part.count, layout.w, layout.c * filters.step,
                   sums.pitch,   ahead};
    };
    const auto address = [&](const void* data, const Layout& layout) {
      const int64_t position = layout.offset(tile.n.first + n, tile.z.first + z, tile.p.first + p,
                                             tile.q.first + run.first);
      const int filter = filters.first + part.first * filters.step;
      return const_cast<void*>(element_at(data, layout.dtype, position + filter * layout.c));
    };
    // Whole vectors of float32 are read and written where they lie.
    const auto rows_of = [&](const void* data, const Layout& layout, float* buffer) {
      const Block own = block(layout);
      const bool in_place =
          own.dtype == DType::kFloat32 && own.column_step == 1 && part.count % isa.tile.lanes == 0;
      return in_place ? Rows{static_cast<float*>(address(data, layout)), run.count, part.count,
                             own.row_step, own.ahead}
                      : Rows{buffer, run.count, part.count, sums.pitch};
    };
    float* values = sums.line(n, z, p) + run.first * sums.pitch + part.first;
    const Rows target = rows_of(operands.output, problem.output, values);
    Rows added{};
    if (residual != nullptr) {
      added = rows_of(operands.residual, problem.residual, residual);
      if (added.values == residual) {
        isa.load(block(problem.residual), address(operands.residual, problem.residual), residual);
      }
    }
    if (!only_stores) {
      isa.finish(problem, {values, run.count, part.count, sums.pitch}, bias + part.first, added,
                 target);
    }
    if (only_stores || target.values == values) {
      isa.store(block(problem.output), address(operands.output, problem.output), values);
    }
  };
  // Runs of even length, so that none is too short for a vector.
  const int run_length = ceil_div(length, ceil_div(length, kRunPositions));
  for_each_block(filters.count, channels_per_pass(problem.output, filters.count), [&](Range part) {
    for_each_line(lines, [&](int n, int z, int p) {
      for_each_block(length, run_length, [&](Range run) { finish_run(part, n, z, p, run); });
    });
  });
}

}  // namespace voxconv::cpu
