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

#include "common/norm.h"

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

using Shape = std::array<int, 5>;

inline Axis read_axis(nb::handle op, int index) {
  const nb::object axis = op.attr("axes")[index];
  const auto [length, shift] = nb::cast<std::array<int, 2>>(op.attr("folds")[index]);
  return {field<int>(axis, "input"),
          field<int>(axis, "filter"),
          field<int>(axis, "output"),
          field<int>(axis, "stride"),
          field<int>(axis, "dilation"),
          field<int>(axis, "lo"),
          enum_field<PadMode>(axis, "padding_mode", {"zeros", "replicate", "reflect", "circular"}),
          field<int>(axis, "upsample"),
          field<int>(axis, "spacing"),
          {length, shift, field<Shape>(op.attr("weight"), "shape")[index + 2]}};
}

inline Activation read_activation(nb::handle owner) {
  return enum_field<Activation>(owner, "activation",
                                {"none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"});
}

inline Measure read_measure(nb::handle measure) {
  if (measure.is_none()) {
    return {};
  }
  return {enum_field<NormKind>(measure, "kind", {"none", "rms", "l2", "layer", "group"}),
          field<int>(measure, "groups"), field<bool>(measure, "per_frame"),
          field<float>(measure, "eps")};
}

// Where a tensor starts: so many bytes into a named buffer.
class Place {
 public:
  // The tensor may be None.
  Layout read(nb::handle tensor) {
    if (tensor.is_none()) {
      return {};
    }
    buffer_ = tensor.attr("buffer");
    offset_ = field<intptr_t>(tensor, "offset");
    const auto dtype = enum_field<DType>(tensor, "dtype", {"float16", "bfloat16", "float32"});
    const auto strides = field<std::array<int64_t, 5>>(tensor, "strides");
    return {dtype, strides[0], strides[1], strides[2], strides[3], strides[4]};
  }

  Repeated read(nb::handle tensor, const Shape& whole) {
    Shape box{1, 1, 1, 1, 1};
    const Shape shape = tensor.is_none() ? whole : field<Shape>(tensor, "shape");
    for (size_t axis = 0; axis < box.size(); ++axis) {
      if (shape[axis] < 1 || whole[axis] % shape[axis] != 0) {
        throw std::invalid_argument("an operand's extents do not divide the input's");
      }
      box[axis] = whole[axis] / shape[axis];
    }
    return {read(tensor), box[0], box[1], box[2], box[3], box[4]};
  }

  // `addresses` has the buffers' addresses by name. The GIL must be held.
  void* operator()(const nb::dict& addresses) const {
    return reinterpret_cast<void*>(buffer_ ? nb::cast<uintptr_t>(addresses[buffer_]) + offset_ : 0);
  }

  explicit operator bool() const { return buffer_.is_valid(); }
  intptr_t offset() const { return offset_; }

 private:
  nb::object buffer_;
  intptr_t offset_ = 0;
};

}  // namespace detail

// A `Conv` of python/voxconv/_ops/conv.py, read once. Its input is its first source.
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
    problem.d = read_axis(op, 0);
    problem.h = read_axis(op, 1);
    problem.w = read_axis(op, 2);
    problem.input = input_.read(op.attr("sources")[0]);
    problem.history = history_.read(op.attr("history"));
    problem.weight = weight_.read(op.attr("weight"));
    problem.bias = bias_.read(epilogue.attr("bias"));
    problem.residual = residual_.read(epilogue.attr("residual"));
    problem.output = output_.read(op.attr("destination"));
    problem.weight_group =
        field<Shape>(op.attr("weight"), "shape")[0] / problem.groups * problem.weight.n;
    if (field<bool>(op.attr("filters"), "transposed")) {
      std::swap(problem.weight.n, problem.weight.c);
    }
    problem.alpha = field<float>(epilogue, "alpha");
    problem.activation = read_activation(epilogue);
    problem.slope = field<float>(epilogue, "slope");
  }

  Operands operands(const nb::dict& addresses) const {
    return {input_(addresses), history_(addresses),  weight_(addresses),
            bias_(addresses),  residual_(addresses), output_(addresses)};
  }

  intptr_t weight_offset() const { return weight_.offset(); }

  Problem problem{};

 private:
  detail::Place input_, history_, weight_, bias_, residual_, output_;
};

// A `Norm` or `Statistics` of python/voxconv/_ops/norm.py, read once.
class NormOp {
 public:
  explicit NormOp(nb::handle op) {
    using namespace detail;
    const auto shape = field<Shape>(op, "shape");
    const nb::object normalization = op.attr("normalization");
    problem = {shape[0],
               shape[1],
               shape[2],
               shape[3],
               shape[4],
               input_.read(op.attr("input")),
               residual_.read(op.attr("residual")),
               output_.read(op.attr("destination")),
               mean_.read(normalization.attr("mean"), shape),
               factor_.read(normalization.attr("factor"), shape),
               scale_.read(normalization.attr("scale"), shape),
               shift_.read(normalization.attr("shift"), shape),
               read_measure(normalization.attr("measure")),
               read_activation(normalization),
               field<float>(normalization, "slope")};
  }

  NormOperands operands(const nb::dict& addresses) const {
    return {input_(addresses), mean_(addresses),     factor_(addresses), scale_(addresses),
            shift_(addresses), residual_(addresses), output_(addresses)};
  }

  bool changes_values() const {
    return mean_ || factor_ || scale_ || shift_ || problem.activation != Activation::kNone;
  }

  NormProblem problem;

 private:
  detail::Place input_, mean_, factor_, scale_, shift_, residual_, output_;
};

inline void bind_ops(nb::module_& module) {
  nb::class_<Op>(module, "Op").def(nb::init<nb::handle>());
  nb::class_<NormOp>(module, "NormOp").def(nb::init<nb::handle>());
  // Cached plans hold their ops until the interpreter ends.
  nb::set_leak_warnings(false);
}

}  // namespace voxconv
