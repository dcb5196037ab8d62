// The functions that the `_cuda` and `_emulator` modules have in common.
#pragma once

#include "common/bindings.h"
#include "cuda/common/registry.h"
#include "cuda/norm/norm.h"
#include "cuda/sm80/pitfalls.h"

namespace voxconv::cuda {

inline void translate_kernel_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const KernelError& error) {
    const nb::object type = nb::module_::import_("voxconv._errors").attr("KernelError");
    PyErr_SetString(type.ptr(), error.what());
  }
}

inline void bind_kernels(nb::module_& module) {
  using namespace nb::literals;
  bind_ops(module);
  nb::register_exception_translator(translate_kernel_error);

  module.def(
      "launch",
      [](const std::string& kernel, const Op& op, int splits, const nb::dict& addresses,
         uintptr_t stream) {
        const Call call{op.problem, op.operands(addresses), splits,
                        reinterpret_cast<void*>(stream)};
        const nb::gil_scoped_release released;
        launch_by_name(kernel, call);
      },
      "kernel"_a, "op"_a, "splits"_a, "addresses"_a, "stream"_a);

  const auto bind_norm = [&](const char* name, void (*launch)(const norm::Call&)) {
    module.def(
        name,
        [launch](const NormOp& op, nb::handle split, nb::handle workspace,
                 const nb::dict& addresses, uintptr_t stream) {
          using detail::field;
          // `workspace` is the name of a buffer, if the kernel needs one.
          const auto scratch = workspace.is_none() ? 0 : nb::cast<uintptr_t>(addresses[workspace]);
          const norm::Call call{op.problem,
                                op.operands(addresses),
                                {field<int>(split, "channel_lanes"), field<int>(split, "channels"),
                                 field<int>(split, "slices"), field<bool>(split, "by_frame")},
                                reinterpret_cast<void*>(scratch),
                                reinterpret_cast<void*>(stream)};
          const nb::gil_scoped_release released;
          launch(call);
        },
        "op"_a, "split"_a, "workspace"_a.none(), "addresses"_a, "stream"_a);
  };
  bind_norm("launch_norm", norm::launch_norm);
  bind_norm("launch_statistics", norm::launch_statistics);
  module.def(
      "launch_trilinear",
      [](const NormOp& op, const nb::dict& addresses, uintptr_t stream) {
        const norm::Call call{
            op.problem, op.operands(addresses), {}, nullptr, reinterpret_cast<void*>(stream)};
        const nb::gil_scoped_release released;
        norm::launch_trilinear(call);
      },
      "op"_a, "addresses"_a, "stream"_a);

  module.def(
      "launch_experiment",
      [](const Op& op, const nb::dict& addresses, uintptr_t stream, bool analytic,
         bool no_beta_scaling, float beta, bool packed_bias) {
        const Call call{op.problem, op.operands(addresses), 1, reinterpret_cast<void*>(stream)};
        const nb::gil_scoped_release released;
        launch_experiment({analytic, no_beta_scaling, beta, packed_bias}, call);
      },
      "op"_a, "addresses"_a, "stream"_a, "analytic"_a, "no_beta_scaling"_a, "beta"_a,
      "packed_bias"_a);
}

}  // namespace voxconv::cuda
