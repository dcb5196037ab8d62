#include "cpu/driver/epilogue.h"

namespace voxconv::cpu {
namespace {

// Finished and stored together, so that they are still in the L1 cache for the second step.
constexpr int kRunPositions = 32;

}  // namespace

Epilogue::Epilogue(int largest_pitch, ScratchLayout& layout)
    : bias_(layout.add(largest_pitch)), residual_(layout.add(kRunPositions * largest_pitch)) {}

void Epilogue::finish(const Method& method, const Operands& operands, const Tile& tile,
                      Filters filters, const Sums& sums, std::byte* scratch) const {
  const Problem& problem = method.problem;
  const InstructionSet& isa = *method.isa;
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
    float* values = sums.line(n, z, p) + run.first * sums.pitch + part.first;
    if (residual != nullptr) {
      isa.load(block(problem.residual), address(operands.residual, problem.residual), residual);
    }
    if (!only_stores) {
      isa.finish(problem, block(problem.output), values, bias + part.first, residual);
    }
    isa.store(block(problem.output), address(operands.output, problem.output), values);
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
