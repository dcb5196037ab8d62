#include "cpu/norm/trilinear.h"

#include <stdexcept>

#include "cpu/driver/parallel.h"

namespace voxconv::cpu {
namespace {

constexpr int kLinesPerItem = 8;

// An output lies a quarter of the way from its nearer input to its farther one.
struct Neighbours {
  Neighbours(int output, int outputs)
      : inputs{output / 2, std::clamp(output / 2 + (output % 2 ? 1 : -1), 0, outputs / 2 - 1)} {}

  static constexpr float kWeights[2] = {0.75f, 0.25f};
  int inputs[2];
};

}  // namespace

Trilinear::Trilinear(const NormProblem& problem, const InstructionSet& isa,
                     const Patching& patching)
    : problem_(problem), isa_(isa), patching_(patching) {
  if (std::min({patching.positions, patching.channels, patching.threads}) < 1 ||
      !patching.channels_last ||
      (patching.positions | problem.depth | problem.height | problem.width) % 2 != 0) {
    throw std::invalid_argument("a doubling needs even extents, and channels-last patches");
  }
  Patching of_input = patching;
  of_input.positions = patching.positions / 2 + 2;
  for (Buffer<float>& line : lines_) {
    line = layout_.add(of_input.floats());
  }
  residual_ = layout_.add(patching.floats());
  target_ = layout_.add(patching.floats());
}

void Trilinear::run(const NormOperands& operands, bool on_openmp) const {
  const Scratch scratch(workspace_bytes(), patching_.threads);
  const int64_t items =
      int64_t{problem_.batch} * problem_.depth * ceil_div(problem_.height, kLinesPerItem);
  parallel_for(items, patching_.threads, on_openmp, [&](int thread, int64_t index) {
    const Range lines = take_block(index, problem_.height, kLinesPerItem);
    const int d = take_block(index, problem_.depth, 1).first;
    for (int h = lines.first; h < lines.first + lines.count; ++h) {
      for_each_block(problem_.width, patching_.positions, [&](Range w) {
        for_each_block(problem_.channels, patching_.channels, [&](Range c) {
          write({static_cast<int>(index), d, h, w, c, true}, operands,
                scratch.data() + thread * layout_.bytes);
        });
      });
    }
  });
}

void Trilinear::write(const Patch& patch, const NormOperands& operands, std::byte* scratch) const {
  const auto read = [&](const Patch& part, const void* data, const Layout& layout,
                        const Buffer<float>& buffer) {
    return part.read(isa_, data, layout, part.in_buffer(buffer.in(scratch)), layout.h);
  };
  // The inputs under the patch, and one more on each side that has one.
  const int first = std::max(patch.w.first / 2 - 1, 0);
  const int end = std::min((patch.w.first + patch.w.count) / 2 + 1, problem_.width / 2);
  const Neighbours z(patch.d, problem_.depth), p(patch.h, problem_.height);

  Doubling doubling{};
  doubling.first = patch.w.first / 2 - first;
  for (int k = 0; k < 4; ++k) {
    const Patch line{patch.n, z.inputs[k / 2], p.inputs[k % 2], {first, end - first}, patch.c,
                     true};
    doubling.lines[k] = read(line, operands.input, problem_.input, lines_[k]);
    doubling.weights[k] = Neighbours::kWeights[k / 2] * Neighbours::kWeights[k % 2];
  }
  if (operands.residual != nullptr) {
    doubling.residual = read(patch, operands.residual, problem_.residual, residual_);
  }
  const Layout& layout = problem_.output;
  const Rows buffer = patch.in_buffer(target_.in(scratch));
  doubling.target = patch.find(operands.output, layout, buffer, layout.h);
  isa_.interpolate(doubling);
  if (doubling.target.values == buffer.values) {
    const void* address = element_at(operands.output, layout.dtype, patch.offset(layout));
    isa_.store(patch.block(layout, buffer.pitch, layout.h), const_cast<void*>(address),
               buffer.values);
  }
}

}  // namespace voxconv::cpu
