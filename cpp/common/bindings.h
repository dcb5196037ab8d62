// What every compiled module takes from Python: an op, and the addresses of its buffers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/problem.h"

namespace voxconv {

namespace nb = nanobind;

namespace detail {

template <class Value>
Value field(nb::handle object, const char* name) {
  return nb::cast<Value>(object.attr(name));
}

// `names` spells the enumerators in their order.
template <class Enum>
Enum enum_field(nb::handle object, const char* name, std::initializer_list<const char*> names) {
  const auto value = field<std::string>(object, name);
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end()) {
    throw std::invalid_argument("unknown " + std::string(name) + " '" + value + "'");
  }
  return static_cast<Enum>(found - names.begin());
}

inline Axis read_axis(nb::handle axis) {
  return {field<int>(axis, "input"),
          field<int>(axis, "filter"),
          field<int>(axis, "output"),
          field<int>(axis, "stride"),
          field<int>(axis, "dilation"),
          field<int>(axis, "lo"),
          enum_field<PadMode>(axis, "padding_mode", {"zeros", "replicate", "reflect", "circular"})};
}

}  // namespace detail

// A `Conv` of python/voxconv/_ops/conv.py, read once.
class Op {
 public:
  explicit Op(nb::handle op) {
    using namespace detail;
    const nb::object epilogue = op.attr("epilogue");
    problem.batch = field<int>(op, "batch");
    problem.in_channels = field<int>(op, "in_channels");
    problem.out_channels = field<int>(op, "out_channels");
    problem.groups = field<int>(op, "groups");
    problem.history_frames = field<int>(op, "history_frames");
    problem.d = read_axis(op.attr("axes")[0]);
    problem.h = read_axis(op.attr("axes")[1]);
    problem.w = read_axis(op.attr("axes")[2]);
    problem.input = read_operand(op.attr("input"));
    problem.history = read_operand(op.attr("history"));
    problem.weight = read_operand(op.attr("weight"));
    problem.bias = read_operand(epilogue.attr("bias"));
    problem.residual = read_operand(epilogue.attr("residual"));
    problem.output = read_operand(op.attr("destination"));
    problem.alpha = field<float>(epilogue, "alpha");
    problem.activation = enum_field<Activation>(
        epilogue, "activation", {"none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"});
    problem.slope = field<float>(epilogue, "slope");
  }

  // `addresses` has the buffers' addresses by name. The GIL must be held.
  Operands operands(const nb::dict& addresses) const {
    const auto at = [&](int index) {
      const auto& [buffer, offset] = places_[index];
      return reinterpret_cast<void*>(buffer ? nb::cast<uintptr_t>(addresses[buffer]) + offset : 0);
    };
    return {at(0), at(1), at(2), at(3), at(4), at(5)};
  }

  Problem problem{};

 private:
  // Called in the order of the fields of Operands.
  Layout read_operand(nb::handle tensor) {
    using namespace detail;
    if (tensor.is_none()) {
      places_.emplace_back();
      return {};
    }
    places_.emplace_back(tensor.attr("buffer"), field<intptr_t>(tensor, "offset"));
    const auto dtype = enum_field<DType>(tensor, "dtype", {"float16", "bfloat16", "float32"});
    const auto strides = field<std::array<int64_t, 5>>(tensor, "strides");
    return {dtype, strides[0], strides[1], strides[2], strides[3], strides[4]};
  }

  std::vector<std::pair<nb::object, intptr_t>> places_;  // A buffer's name, and bytes into it.
};

inline void bind_op(nb::module_& module) {
  nb::class_<Op>(module, "Op").def(nb::init<nb::handle>());
  // Cached plans hold their ops until the interpreter ends.
  nb::set_leak_warnings(false);
}

}  // namespace voxconv
