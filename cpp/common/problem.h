// One convolution, as every kernel sees it. bindings.h makes it from an op.
//
// The letters are CUTLASS's. The input is N samples of C channels over D x H x W, the weight is K
// filters of T x R x S taps, and the output is N samples of K channels over Z x P x Q.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define VOXCONV_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker never shares a copy built for one instruction set with code
// built for another.
#define VOXCONV_INLINE inline __attribute__((always_inline))
#endif

namespace voxconv {

enum class DType { kFloat16, kBFloat16, kFloat32 };
enum class PadMode { kZeros, kReplicate, kReflect, kCircular };
enum class Activation { kNone, kRelu, kLeakyRelu, kSilu, kGelu, kGeluTanh };

// Tap j of a filter is the sum of the weight's `length` taps from j * length - shift on.
struct Fold {
  int length;
  int shift;
  int weight_taps;

  VOXCONV_INLINE int first(int tap) const { return tap == 0 ? 0 : tap * length - shift; }
  VOXCONV_INLINE int end(int tap) const {
    return length - shift < weight_taps - tap * length ? (tap + 1) * length - shift : weight_taps;
  }
};

// One spatial axis.
struct Axis {
  int input;  // After upsampling or spacing. In depth, this counts the history's frames too.
  int filter;
  int output;
  int stride;
  int dilation;
  int pad;  // The low side; `output` sets the high side. Negative for a piece of a larger problem.
  PadMode mode;
  int upsample;  // Each stored element counts this many times.
  int spacing;   // Stored elements lie this far apart, with zeros between them.
  Fold fold;

  VOXCONV_INLINE int expansion() const { return upsample * spacing; }
};

// An operand's type, and its strides in elements. A weight's `n` steps over K.
struct Layout {
  DType dtype;
  int64_t n, c, d, h, w;

  VOXCONV_INLINE int64_t offset(int64_t sample, int64_t z, int64_t p, int64_t q) const {
    return sample * n + z * d + p * h + q * w;
  }
};

struct Problem {
  int batch;
  int in_channels;
  int out_channels;
  int groups;
  int history_frames;
  Axis d, h, w;
  Layout input, history, weight, bias, residual, output;
  int64_t weight_group;  // From a group's first filter to the next group's.
  float alpha;
  Activation activation;
  float slope;

  VOXCONV_INLINE int64_t taps() const { return int64_t{d.filter} * h.filter * w.filter; }
  VOXCONV_INLINE int64_t positions() const {
    return int64_t{batch} * d.output * h.output * w.output;
  }
  VOXCONV_INLINE bool is_expanded() const {
    return (d.expansion() | h.expansion() | w.expansion()) > 1;
  }
  VOXCONV_INLINE int group_in_channels() const { return in_channels / groups; }
  VOXCONV_INLINE int group_out_channels() const { return out_channels / groups; }
};

// The address of each operand's first element; null for one that is absent.
struct Operands {
  const void* input;
  const void* history;
  const void* weight;
  const void* bias;
  const void* residual;
  void* output;
};

VOXCONV_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : 2;
}

template <class Integer>
VOXCONV_INLINE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return value / divisor + (value % divisor != 0);
}

}  // namespace voxconv
