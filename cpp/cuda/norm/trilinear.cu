// Trilinear doubling, with a residual.
//
// Along an axis, the outputs 2i - 1 and 2i lie between the inputs i - 1 and i, a quarter of the way
// from each. So the 8 inputs at the corners of a cell give the 8 outputs within it, and a thread
// does that for one vector of channels. A cell on the border has its outer corners clamped.
#include "cuda/common/elements.cuh"
#include "cuda/norm/norm.h"

namespace voxconv::cuda::norm {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 2;  // At the least. It leaves a cell all the registers it wants.
constexpr int kCorners = 8;         // The bits of a corner's number are its sides in d, h and w.

// One position's share of a thread's channels.
template <class Element>
struct Channels {
  static constexpr int kCount = Vector<Element>::kCount;

  __device__ void add(const Element* first, int64_t step, int count) {
    if (is_vector(first, step, count)) {
      const uint4 bits = *reinterpret_cast<const uint4*>(first);
      const auto& vector = reinterpret_cast<const Vector<Element>&>(bits);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        values[c] += static_cast<float>(vector.values[c]);
      }
      return;
    }
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      values[c] += c < count ? static_cast<float>(first[c * step]) : 0.0f;
    }
  }

  __device__ void store(Element* first, int64_t step, int count) const {
    Vector<Element> vector;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      vector.values[c] = static_cast<Element>(values[c]);
    }
    if (is_vector(first, step, count)) {
      return __stwb(reinterpret_cast<uint4*>(first), reinterpret_cast<uint4&>(vector));
    }
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (c < count) {
        first[c * step] = vector.values[c];
      }
    }
  }

  static __device__ bool is_vector(const Element* first, int64_t step, int count) {
    return step == 1 && count == kCount && reinterpret_cast<uintptr_t>(first) % kVectorBytes == 0;
  }

  float values[kCount];
};

// Moves each corner's values to the nearest output, one axis at a time.
template <class Element>
__device__ void move_inwards(Channels<Element> (&corners)[kCorners]) {
#pragma unroll
  for (int bit = 1; bit < kCorners; bit *= 2) {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
      for (int c = 0; c < Channels<Element>::kCount && (corner & bit) == 0; ++c) {
        float& low = corners[corner].values[c];
        float& high = corners[corner | bit].values[c];
        const float near_low = 0.75f * low + 0.25f * high;
        high = 0.25f * low + 0.75f * high;
        low = near_low;
      }
    }
  }
}

// Takes the fastest digit off a thread's number.
__device__ int take(int64_t& index, int count) {
  const int digit = static_cast<int>(index % count);
  index /= count;
  return digit;
}

template <class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    interpolate(const __grid_constant__ Call call) {
  constexpr int kCount = Channels<Element>::kCount;
  const NormProblem& problem = call.problem;
  const int depth = problem.depth / 2, height = problem.height / 2, width = problem.width / 2;
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int c = take(index, ceil_div(problem.channels, kCount)) * kCount;
  const int w = take(index, width + 1);
  const int h = take(index, height + 1);
  const int d = take(index, depth + 1);
  if (index >= problem.batch) {
    return;
  }
  const int count = min(kCount, problem.channels - c);
  const auto offset = [&](const Layout& layout, int z, int p, int q) {
    return layout.offset(index, z, p, q) + c * layout.c;
  };

  Channels<Element> corners[kCorners] = {};
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const int z = corner & 4 ? min(d, depth - 1) : max(d - 1, 0);
    const int p = corner & 2 ? min(h, height - 1) : max(h - 1, 0);
    const int q = corner & 1 ? min(w, width - 1) : max(w - 1, 0);
    const auto* input = static_cast<const Element*>(call.operands.input);
    corners[corner].add(input + offset(problem.input, z, p, q), problem.input.c, count);
  }
  move_inwards(corners);
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const int z = 2 * d - !(corner & 4), p = 2 * h - !(corner & 2), q = 2 * w - !(corner & 1);
    if (min(z, min(p, q)) < 0 || z == problem.depth || p == problem.height || q == problem.width) {
      continue;
    }
    if (const auto* residual = static_cast<const Element*>(call.operands.residual)) {
      corners[corner].add(residual + offset(problem.residual, z, p, q), problem.residual.c, count);
    }
    auto* output = static_cast<Element*>(call.operands.output);
    corners[corner].store(output + offset(problem.output, z, p, q), problem.output.c, count);
  }
}

}  // namespace

void launch_trilinear(const Call& call) {
  const NormProblem& problem = call.problem;
  require((problem.depth | problem.height | problem.width) % 2 == 0, "even extents");
  const int64_t cells = int64_t{problem.batch} * (problem.depth / 2 + 1) *
                        (problem.height / 2 + 1) * (problem.width / 2 + 1);
  with_element_type(problem.output.dtype, [&](auto type) {
    using Element = decltype(type);
    const int64_t threads = cells * ceil_div(problem.channels, Channels<Element>::kCount);
    launch_kernel(interpolate<Element>, grid_extent(ceil_div<int64_t>(threads, kThreads)), kThreads,
                  0, call.stream, call);
  });
}

}  // namespace voxconv::cuda::norm
