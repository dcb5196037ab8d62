#include "cpu/norm/group_statistics.h"

#include <stdexcept>

#include "cpu/driver/parallel.h"

namespace voxconv::cpu {
namespace {

// More domains than have so many are taken in turns, so that the workspace does not grow.
constexpr int64_t kMaxPartials = 1 << 16;
constexpr int64_t kPartialsPerThread = 1 << 13;  // Fewer do not pay for waking one.

}  // namespace

GroupStatistics::GroupStatistics(const NormProblem& problem, const InstructionSet& isa,
                                 const Patching& patching)
    : problem_(problem), isa_(isa), patching_(patching) {
  const int groups = problem.measure.groups;
  if (std::min({patching.positions, patching.channels, patching.slices, patching.threads}) < 1 ||
      problem.measure.kind != NormKind::kGroup || groups < 1 || problem.channels % groups != 0) {
    throw std::invalid_argument("a patch is empty, or the channels do not make these groups");
  }
  values_ = layout_.add(patching.floats());
  moments_ = {patching.channels, layout_};
  const int64_t of_domain = int64_t{problem.channels} * patching.slices;
  domains_at_once_ =
      std::clamp<int64_t>(kMaxPartials / of_domain, 1, int64_t{problem.batch} * frames());
  shared_.bytes = patching.threads * layout_.bytes;
  partials_ = shared_.add<Partial>(domains_at_once_ * of_domain);
}

void GroupStatistics::run(const NormOperands& operands, bool on_openmp) const {
  const Scratch scratch(workspace_bytes(), patching_.threads);
  Partial* partials = partials_.in(scratch.data());
  const int slices = patching_.slices, groups = problem_.measure.groups;
  const int64_t of_domain = int64_t{problem_.channels} * slices;
  const int64_t items = int64_t{slices} * ceil_div(problem_.channels, patching_.channels);
  const int64_t all_domains = int64_t{problem_.batch} * frames();
  for (int64_t first = 0; first < all_domains; first += domains_at_once_) {
    const int64_t domains = std::min(domains_at_once_, all_domains - first);
    parallel_for(domains * items, patching_.threads, on_openmp, [&](int thread, int64_t index) {
      const int slice = take_block(index, slices, 1).first;
      const Range channels = take_block(index, problem_.channels, patching_.channels);
      measure(operands.input, first + index, slice, channels, partials + index * of_domain,
              scratch.data() + thread * layout_.bytes);
    });
    const auto threads =
        std::clamp<int64_t>(domains * of_domain / kPartialsPerThread, 1, patching_.threads);
    parallel_for(domains * groups, static_cast<int>(threads), on_openmp, [&](int, int64_t index) {
      merge(partials + index * (of_domain / groups), first + index / groups,
            static_cast<int>(index % groups), operands.output);
    });
  }
}

void GroupStatistics::measure(const void* input, int64_t domain, int slice, Range channels,
                              Partial* partials, std::byte* scratch) const {
  const int depth = problem_.depth / frames();
  const int64_t patches =
      int64_t{depth} * problem_.height * ceil_div(problem_.width, patching_.positions);
  const int64_t each = ceil_div<int64_t>(patches, patching_.slices);
  const Layout& layout = problem_.input;
  const int64_t ahead =
      patching_.positions < problem_.width ? patching_.positions * layout.w : layout.h;

  Moments moments(problem_.measure, channels.count, moments_, scratch);
  Patch patch{static_cast<int>(domain / frames()), 0, 0, {}, channels, patching_.channels_last};
  for (int64_t number = slice * each; number < std::min((slice + 1) * each, patches); ++number) {
    int64_t index = number;
    patch.w = take_block(index, problem_.width, patching_.positions);
    patch.h = take_block(index, problem_.height, 1).first;
    patch.d = static_cast<int>(index + domain % frames());
    const Rows buffer = patch.in_buffer(values_.in(scratch));
    moments.add(isa_, patch, patch.read(isa_, input, layout, buffer, ahead));
  }
  for (int c = 0; c < channels.count; ++c) {
    partials[int64_t{channels.first + c} * patching_.slices + slice] = {
        moments.count(), moments.mean(c), moments.squares(c)};
  }
}

void GroupStatistics::merge(const Partial* partials, int64_t domain, int group,
                            void* output) const {
  const int groups = problem_.measure.groups;
  Partial total{};
  for (int64_t i = 0; i < int64_t{problem_.channels / groups} * patching_.slices; ++i) {
    const auto [count, mean, squares] = partials[i];
    Merger<double>(total.count, count)(total.mean, total.squares, mean, squares);
    total.count += count;
  }
  const Layout& layout = problem_.output;
  float* mean = static_cast<float*>(output) + group * layout.c +
                layout.offset(domain / frames(), domain % frames(), 0, 0);
  mean[0] = static_cast<float>(total.mean);
  mean[groups * layout.c] =
      static_cast<float>(norm_factor(problem_.measure, total.count, total.squares));
}

}  // namespace voxconv::cpu
