// The micro-kernels for one vector of a panel, at stride 1 along W. There the general ones load an
// input for each product. These load it once for all the taps that meet it.
#pragma once

#include "cpu/microkernels/fold.h"
#include "cpu/microkernels/strips.h"

namespace voxconv::cpu {
namespace {

// Each sum gets its products in the taps' order.
template <int kPositions, int kRun, class Load>
inline void slide(const float* inputs, int64_t spacing, Load load, const Vector (&taps)[kRun],
                  Vector (&sums)[kPositions]) {
  unrolled<kPositions + kRun - 1>([&](auto i) {
    const Vector input = load(inputs);
    inputs += spacing;
    asm("" : "+r"(inputs));  // Or GCC keeps each multiple of the spacing, on the stack.
    unrolled<kRun>([&](auto s) {
      constexpr int kPosition = decltype(i)::value - decltype(s)::value;
      if constexpr (kPosition >= 0 && kPosition < kPositions) {
        add_product(sums[kPosition], input, taps[s]);
      }
    });
  });
}

// Calls strip(size, first, done) for strips that cover each line. A line's last one steps back to
// be whole, so its first `done` positions are another's.
template <class Strip>
inline void for_each_strip(const Products& products, Strip strip) {
  constexpr int kSizes = __builtin_ctz(kEvenStrip);
  const int line = products.line;
  for (int start = 0; start < products.positions; start += line) {
    for (int q = 0, size = kEvenStrip; q < line; q += size) {
      while (size > line || (size > kQuad && size / 2 >= line - q)) {
        size = size > kQuad ? size / 2 : 1;
      }
      const int first = q + size <= line ? q : line - size;
      with_constant<kSizes>(size > 1 ? __builtin_ctz(size) : 1, [&](auto bits) {
        strip(std::integral_constant<int, (bits > 1 ? 1 << bits : 1)>{}, start + first, q - first);
      });
    }
  }
}

template <int kPositions, int kRun>
__attribute__((flatten, noinline)) void slide_groups(const Products& products, int first,
                                                     int vector) {
  const int64_t row = products.vectors * kLanes,
                spacing = products.offsets[1] - products.offsets[0];
  const float* corner = products.window + products.corners[first] + vector * kLanes;
  const float* weights = products.panel + vector * kLanes;
  const float* fetched = take_wanted(products, products.steps / kRun * kLineFloats);
  Vector sums[kPositions], taps[kRun];
  unrolled<kPositions>([&](auto p) { sums[p] = Vector{}; });
  for (int step = 0; step < products.steps; step += kRun, fetched += kLineFloats) {
    __builtin_prefetch(fetched, 0, 2);
    unrolled<kRun>([&](auto s) { taps[s] = get(weights + (step + s) * row); });
    slide(
        corner + products.offsets[step], spacing, [](const float* at) { return get(at); }, taps,
        sums);
  }
  float* target = products.sums + int64_t{first} * products.pitch + vector * kLanes;
  unrolled<kPositions>([&](auto p) { put(target + p * products.pitch, sums[p]); });
}

// For a depthwise layer, if it can. The bits are those of the general kernel.
inline bool slide_groups(const Products& products) {
  const int32_t *corners = products.corners, *offsets = products.offsets;
  if (!has_kernel_for_run(products) || products.line < kQuad ||
      corners[1] - corners[0] != offsets[1] - offsets[0]) {
    return false;
  }
  with_constant<kMaxRun / 2>(products.run / 2, [&](auto half) {
    for (int vector = 0; vector < products.vectors; ++vector) {
      for_each_strip(products, [&](auto size, int first, int) {
        slide_groups<size, 2 * decltype(half)::value + 1>(products, first, vector);
      });
    }
  });
  return true;
}

template <int kPositions, int kRun, int kFold>
__attribute__((flatten, noinline)) void slide_filters(const Products& products, int first,
                                                      int done) {
  const int channels = products.channels, runs = products.steps / (channels * kRun);
  const float* corner = products.window + products.corners[first];
  const float* weights = products.panel;
  const float* fetched = take_wanted(products, runs * (channels / kFold) * kLineFloats);
  const int32_t* offsets = products.offsets;
  Vector sums[kPositions], taps[kRun];
  unrolled<kPositions>([&](auto p) { sums[p] = Vector{}; });
  for (int left = channels; left > 0; left -= kLineFloats) {
    const int64_t chunk = left < kLineFloats ? left : kLineFloats;
    for (int run = 0; run < runs;
         ++run, offsets += kRun * chunk, weights += kRun * chunk * kLanes) {
      const float* inputs = corner + *offsets;
      for (int64_t c = 0; c < chunk; c += kFold, fetched += kLineFloats) {
        __builtin_prefetch(fetched, 0, 2);
        unrolled<kRun>(
            [&](auto s) { taps[s] = folded_weights<kFold>(weights + (s * chunk + c) * kLanes); });
        slide(
            inputs + c, channels, [](const float* at) { return repeated<kFold>(at); }, taps, sums);
      }
    }
  }
  float* target = products.sums + int64_t{first} * products.pitch;
  unrolled<kPositions>([&](auto p) {
    if (p >= done) {
      const Vector sum = unfolded_sums<kFold>(sums[p]);
      put(target, products.accumulate ? get(target) + sum : sum);
    }
    target += products.pitch;
  });
}

// For 3 or 5 taps.
inline void slide_filters(const Products& products) {
  with_constant<2>(products.run / 2, [&](auto half) {
    with_constant<3>(__builtin_ctz(products.fold) + 1, [&](auto bits) {
      for_each_strip(products, [&](auto size, int first, int done) {
        constexpr int kRun = 2 * decltype(half)::value + 1,
                      kFold = 1 << (decltype(bits)::value - 1);
        slide_filters<size, kRun, kFold>(products, first, done);
      });
    });
  });
}

}  // namespace
}  // namespace voxconv::cpu
