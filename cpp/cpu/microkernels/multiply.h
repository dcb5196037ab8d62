// The micro-kernels. Each keeps the sums of a strip of positions in registers for all its steps.
#pragma once

#include "cpu/microkernels/vector.h"

namespace voxconv::cpu {
namespace {

constexpr int kMaxStrip = 8;  // Each position takes an address register.

// The first few strips each fetch a part of the next panel, at a rate that memory can follow.
constexpr int kFetchingStrips = 4;
// Short dot products, on an input that is read in place, outrun the processor's own prefetching.
constexpr int kShortDotFloats = 256, kInputFloatsAhead = 1024;

// With one use for each input, AVX-512 saves an instruction by broadcasting it within the product.
inline void add_product(Vector& sum, Vector a, const float& b) {
#ifdef __AVX512F__
  Vector pinned = sum;
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(pinned) : "v"(a), "m"(b));
  sum = pinned;
#else
  add_product(sum, a, splat(b));
#endif
}

// The shorter side stays in registers, and the longer one passes through the last that is free.
template <int kShorter, int kLonger>
inline void outer_product(auto shorter, auto longer, auto sum) {
  Vector held[kShorter];
  unrolled<kShorter>([&](auto i) { held[i] = shorter(i); });
  unrolled<kLonger>([&](auto j) {
    const Vector passing = longer(j);
    unrolled<kShorter>([&](auto i) { add_product(sum(i, j), held[i], passing); });
  });
}

template <Lanes kKind, int kPositions, int kVectors>
inline void multiply_strip(const Products& products, int first, const float* fetched) {
  constexpr int kRowFloats = kVectors * kLanes;
  const float* inputs[kPositions];
  Vector sums[kPositions][kVectors];
  const auto for_each_sum = [](auto body) {
    unrolled<kPositions>([&](auto p) { unrolled<kVectors>([&](auto v) { body(p, v); }); });
  };
  unrolled<kPositions>([&](auto p) { inputs[p] = products.window + products.corners[first + p]; });
  for_each_sum([&](auto p, auto v) { sums[p][v] = Vector{}; });
  if (kKind == Lanes::kChannels && products.steps * kLanes <= kShortDotFloats) {
    for (int i = 0; i < kPositions * products.steps * kLanes; i += kLineFloats) {
      prefetch(inputs[0], kInputFloatsAhead + i);
    }
  }

  const float* weights = products.panel;
  const auto step = [&](int64_t offset) {
    const auto input = [&](int p) {
      const float* address = inputs[p] + offset;
      return kKind == Lanes::kFilters ? splat(*address) : get(address);
    };
    const auto weight = [&](int v) { return get(weights + v * kLanes); };
    if constexpr (kKind == Lanes::kGroups) {
      unrolled<kVectors>([&](auto v) {
        const Vector factor = weight(v);
        unrolled<kPositions>(
            [&](auto p) { sums[p][v] += get(inputs[p] + offset + v * kLanes) * factor; });
      });
    } else if constexpr (kKind == Lanes::kFilters && kVectors == 1) {
      const Vector row = weight(0);
      unrolled<kPositions>([&](auto p) { add_product(sums[p][0], row, inputs[p][offset]); });
    } else if constexpr (kPositions < kVectors) {
      outer_product<kPositions, kVectors>(input, weight,
                                          [&](int p, int v) -> Vector& { return sums[p][v]; });
    } else {
      outer_product<kVectors, kPositions>(weight, input,
                                          [&](int v, int p) -> Vector& { return sums[p][v]; });
    }
    weights += kRowFloats;
  };
  // Two steps a turn. With more, GCC runs out of registers.
  const int32_t* offsets = products.offsets;
  const int32_t* const end = offsets + products.steps;
  if (products.steps % 2 != 0) {
    step(*offsets++);
  }
  for (; offsets != end; offsets += 2) {
    constexpr int kFetched = 2 * kRowFloats / kFetchingStrips;
    unrolled<ceil_div(kFetched, kLineFloats)>(
        [&](auto line) { __builtin_prefetch(fetched + line * kLineFloats, 0, 2); });
    fetched += kFetched;
    step(offsets[0]);
    step(offsets[1]);
  }

  const int64_t pitch = products.pitch;
  float* target = products.sums + first * pitch;
  const auto store = [&](auto accumulate) {
    for_each_sum([&](auto p, auto v) {
      float* total = target + p * pitch + v * kLanes;
      put(total, accumulate ? get(total) + sums[p][v] : sums[p][v]);
    });
  };
  if constexpr (kKind == Lanes::kChannels) {
    static_assert(kVectors <= kQuad, "one quad holds a position's dot products");
    // These sums start as zeros.
    unrolled<kPositions>([&](auto p) {
      const auto sum = [&](int v) { return v < kVectors ? sums[p][v] : Vector{}; };
      const Floats<kQuad> dots = sums_of_lanes(sum(0), sum(1), sum(2), sum(3));
      unrolled<kVectors>([&](auto v) { target[p * pitch + v] += dots[int{v}]; });
    });
  } else {
    products.accumulate ? store(std::true_type{}) : store(std::false_type{});
  }
}

// With nothing wanted, a strip fetches what is in the cache already.
inline const float* take_wanted(const Products& products, int64_t floats) {
  Wanted& wanted = *products.wanted;
  if (wanted.next == wanted.end) {
    return products.panel;
  }
  Run& run = *wanted.next;
  const uintptr_t first = run.first;
  run.first += floats * sizeof(float);
  wanted.next += run.first >= run.end;
  return reinterpret_cast<const float*>(first);
}

template <Lanes kKind, int kPositions, int kVectors>
__attribute__((flatten, noinline)) void multiply_strips(const Products& products, int first,
                                                        int count) {
  const int64_t part = int64_t{products.steps} * (kVectors * kLanes / kFetchingStrips);
  for (int strip = 0; strip < count; ++strip) {
    const float* fetched = first == 0 && strip < kFetchingStrips
                               ? products.next_panel + strip * part
                               : take_wanted(products, part);
    multiply_strip<kKind, kPositions, kVectors>(products, first + strip * kPositions, fetched);
  }
}

template <Lanes kKind>
void multiply(const Products& products) {
  with_constant<kTile.max_vectors>(products.vectors, [&](auto vectors) {
    constexpr int kVectors = vectors;
    constexpr int kFitting = kTile.accumulators / kVectors;
    constexpr int kStrip = kFitting < kMaxStrip ? kFitting : kMaxStrip;
    const int whole = products.positions / kStrip;
    multiply_strips<kKind, kStrip, kVectors>(products, 0, whole);
    with_constant<kStrip - 1>(products.positions % kStrip, [&](auto rest) {
      multiply_strips<kKind, rest, kVectors>(products, whole * kStrip, 1);
    });
  });
}

}  // namespace
}  // namespace voxconv::cpu
