#include "cpu/norm/pass.h"

#include <stdexcept>

#include "cpu/driver/parallel.h"

namespace voxconv::cpu {
namespace {

constexpr int kItemsPerThread = 32;

}  // namespace

// One thread's state, for one run of patches.
class NormPass::Worker {
 public:
  Worker(const NormPass& pass, const NormOperands& operands, std::byte* scratch)
      : pass_(pass),
        problem_(pass.problem_),
        operands_(operands),
        scratch_(scratch),
        coefficients_(pass.isa_, problem_, operands, pass.coefficients_, scratch) {}

  void run(const Patch& patch) {
    if (!problem_.measure.is_per_position()) {
      return normalize(patch, read_input(patch), coefficients_.at(patch));
    }
    Moments moments(problem_.measure, patch.w.count, pass_.moments_, scratch_);
    Rows rows{};
    for_each_part(patch, [&](const Patch& part) {
      rows = read_input(part);
      moments.add(pass_.isa_, part, rows);
    });
    const auto [means, factors] = moments.finish();
    if (pass_.only_measures_) {
      float* table = static_cast<float*>(operands_.output) + patch.offset(problem_.output);
      for (int w = 0; w < patch.w.count; ++w) {
        table[w * problem_.output.w] = means[w];
        table[w * problem_.output.w + problem_.output.c] = factors[w];
      }
      return;
    }
    for_each_part(patch, [&](const Patch& part) {
      Normalization how = coefficients_.at(part);
      how.mean = {means, patch.channels_last, !patch.channels_last};
      how.factor = {factors, patch.channels_last, !patch.channels_last};
      normalize(part, part.c.count == problem_.channels ? rows : read_input(part), how);
    });
  }

 private:
  // The patch's positions, with each block of channels.
  template <class Visit>
  void for_each_part(Patch patch, Visit visit) const {
    for_each_block(problem_.channels, pass_.patching_.channels, [&](Range channels) {
      patch.c = channels;
      visit(patch);
    });
  }

  int64_t ahead(const Patch& patch, const Layout& layout) const {
    return patch.w.count < problem_.width ? patch.w.count * layout.w : layout.h;
  }

  Rows read(const Patch& patch, const void* data, const Layout& layout,
            const Buffer<float>& buffer) const {
    return patch.read(pass_.isa_, data, layout, patch.in_buffer(buffer.in(scratch_)),
                      ahead(patch, layout));
  }

  Rows read_input(const Patch& patch) const {
    if (operands_.input != nullptr) {
      return read(patch, operands_.input, problem_.input, pass_.values_);
    }
    const Rows zeros = patch.in_buffer(pass_.values_.in(scratch_));
    std::fill_n(zeros.values, zeros.count * zeros.pitch, 0.0f);
    return zeros;
  }

  void normalize(const Patch& patch, const Rows& source, Normalization how) const {
    if (operands_.residual != nullptr) {
      const Rows residual = read(patch, operands_.residual, problem_.residual, pass_.residual_);
      how.residual = {residual.values, residual.pitch, true};
    }
    const Layout& layout = problem_.output;
    const Rows buffer = patch.in_buffer(pass_.values_.in(scratch_));
    const Rows target = patch.find(operands_.output, layout, buffer, ahead(patch, layout));
    pass_.isa_.normalize(source, how, target);
    if (target.values == buffer.values) {
      const void* address = element_at(operands_.output, layout.dtype, patch.offset(layout));
      pass_.isa_.store(patch.block(layout, buffer.pitch, ahead(patch, layout)),
                       const_cast<void*>(address), buffer.values);
    }
  }

  const NormPass& pass_;
  const NormProblem& problem_;
  const NormOperands& operands_;
  std::byte* scratch_;
  Coefficients coefficients_;
};

NormPass::NormPass(const NormProblem& problem, const InstructionSet& isa, const Patching& patching,
                   bool only_measures)
    : problem_(problem), isa_(isa), patching_(patching), only_measures_(only_measures) {
  const bool per_position = problem.measure.is_per_position();
  if (std::min({patching.positions, patching.channels, patching.threads}) < 1 ||
      (!per_position && (only_measures || problem.measure.kind != NormKind::kNone))) {
    throw std::invalid_argument("a patch is empty, or a pass cannot take these statistics");
  }
  values_ = layout_.add(patching.floats());
  residual_ = layout_.add(patching.floats());
  coefficients_ = Coefficients::add_buffers(problem, patching.largest(), layout_);
  moments_ = {per_position ? patching.positions : 0, layout_};
}

// Where positions have statistics, a patch stands for all the blocks of their channels.
int64_t NormPass::patches() const {
  const int parts =
      problem_.measure.is_per_position() ? 1 : ceil_div(problem_.channels, patching_.channels);
  return int64_t{problem_.batch} * problem_.depth * problem_.height * parts *
         ceil_div(problem_.width, patching_.positions);
}

// They are numbered as they lie in memory.
Patch NormPass::patch_at(int64_t index) const {
  Patch patch = patching_.largest();
  const auto take_channels = [&](bool now) {
    if (now && !problem_.measure.is_per_position()) {
      patch.c = take_block(index, problem_.channels, patching_.channels);
    }
  };
  take_channels(patch.channels_last);
  patch.w = take_block(index, problem_.width, patching_.positions);
  patch.h = take_block(index, problem_.height, 1).first;
  patch.d = take_block(index, problem_.depth, 1).first;
  take_channels(!patch.channels_last);
  patch.n = static_cast<int>(index);
  return patch;
}

void NormPass::run(const NormOperands& operands, bool on_openmp) const {
  const Scratch scratch(workspace_bytes(), patching_.threads);
  const int64_t total = patches();
  const int64_t each = ceil_div(total, int64_t{patching_.threads} * kItemsPerThread);
  parallel_for(ceil_div(total, each), patching_.threads, on_openmp, [&](int thread, int64_t item) {
    Worker worker(*this, operands, scratch.data() + thread * layout_.bytes);
    for (int64_t index = item * each; index < std::min((item + 1) * each, total); ++index) {
      worker.run(patch_at(index));
    }
  });
}

}  // namespace voxconv::cpu
