#include <nanobind/stl/vector.h>

#include "common/bindings.h"
#include "cpu/driver/convolution.h"
#include "cpu/driver/parallel.h"
#include "cpu/instruction_sets.h"

NB_MODULE(_cpu, module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  using namespace voxconv;
  using namespace voxconv::cpu;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.doc() = "The CPU kernels.";
  bind_op(module);

  nb::class_<Costs>(module, "Costs")
      .def_ro("multiply_add", &Costs::multiply_add)
      .def_ro("stored_sum", &Costs::stored_sum)
      .def_ro("lane_sum", &Costs::lane_sum)
      .def_ro("input_point", &Costs::input_point)
      .def_ro("output_point", &Costs::output_point)
      .def_ro("weight_point", &Costs::weight_point)
      .def_ro("cached_floats", &Costs::cached_floats);
  nb::class_<InstructionSet>(module, "InstructionSet")
      .def_ro("costs", &InstructionSet::costs)
      .def_ro("name", &InstructionSet::name)
      .def_prop_ro("lanes", [](const InstructionSet& self) { return self.tile.lanes; })
      .def_prop_ro("max_vectors", [](const InstructionSet& self) { return self.tile.max_vectors; })
      .def(
          "spin",
          [](const InstructionSet& self, int64_t multiply_adds, int threads) {
            parallel_for(threads, threads, false, [&](int, int64_t) { self.spin(multiply_adds); });
          },
          "multiply_adds"_a, "threads"_a, WithoutGil())
      .def(
          "read",
          [](const InstructionSet& self, uintptr_t address, int64_t floats, int threads) {
            parallel_for(threads, threads, false, [&](int, int64_t part) {
              self.read(reinterpret_cast<float*>(address) + part * floats, floats);
            });
          },
          "address"_a, "floats"_a, "threads"_a, WithoutGil());
  module.def("instruction_sets", supported_instruction_sets, nb::rv_policy::reference);

  nb::class_<Convolution>(module, "Convolution")
      .def(
          "__init__",
          [](Convolution* self, const Op& op, const InstructionSet& isa, nb::handle method,
             nb::handle blocking) {
            using detail::field;
            const auto lanes =
                detail::enum_field<Lanes>(method, "lanes", {"filters", "channels", "groups"});
            new (self) Convolution(
                {op.problem, isa, lanes, field<std::array<int, 3>>(method, "winograd"),
                 field<int>(method, "channels"), field<int>(method, "vectors")},
                {field<std::array<int, 4>>(blocking, "tile"), field<int>(blocking, "panels"),
                 field<int>(blocking, "threads"), field<bool>(blocking, "packs_whole")});
          },
          "op"_a, "isa"_a, "method"_a, "blocking"_a)
      .def_prop_ro("packed_floats", &Convolution::packed_floats)
      .def_prop_ro("workspace_bytes", &Convolution::workspace_bytes)
      .def(
          "pack",
          [](const Convolution& self, uintptr_t weight, uintptr_t packed) {
            self.pack(reinterpret_cast<void*>(weight), reinterpret_cast<float*>(packed));
          },
          "weight"_a, "packed"_a, WithoutGil())
      .def(
          "run",
          [](const Convolution& self, const Op& op, const nb::dict& addresses, uintptr_t packed,
             bool on_openmp) {
            const Operands operands = op.operands(addresses);
            const nb::gil_scoped_release released;
            self.run(operands, reinterpret_cast<float*>(packed), on_openmp);
          },
          "op"_a, "addresses"_a, "packed"_a, "on_openmp"_a);
}
