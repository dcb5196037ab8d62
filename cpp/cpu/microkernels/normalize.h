// A norm's inner loops. They touch nothing past a row's end, so rows may lie in an operand.
#pragma once

#include "cpu/microkernels/activation.h"

namespace voxconv::cpu {
namespace {

struct WholeVector {
  Vector read(const float* address) const { return get(address); }
  void write(float* address, Vector values) const { put(address, values); }
  Vector keep(Vector values) const { return values; }
};

struct PartialVector {
  Vector read(const float* address) const { return get_first(address, count); }
  void write(float* address, Vector values) const { put_first(address, values, count); }
  Vector keep(Vector values) const { return first_lanes(count) ? values : Vector{}; }

  int count;
};

// Calls visit(i, access) for each vector of a row, from `first` on.
template <class Visit>
inline void for_each_vector(int64_t first, int64_t length, Visit visit) {
  for (; first + kLanes <= length; first += kLanes) {
    visit(first, WholeVector{});
  }
  if (first < length) {
    visit(first, PartialVector{static_cast<int>(length - first)});
  }
}

constexpr int kChains = 4;  // Of additions, so that none waits for the one before it.

// Calls add(chain, index) for each index below `count`, with the chain as a constant.
template <class Add>
inline void in_chains(int64_t count, Add add) {
  int64_t index = 0;
  for (; index + kChains <= count; index += kChains) {
    unrolled<kChains>([&](auto chain) { add(chain, index + chain); });
  }
  for (; index < count; ++index) {
    add(std::integral_constant<int, 0>{}, index);
  }
}

struct Sum {
  Vector chains[kChains] = {};

  Vector total() const { return (chains[0] + chains[1]) + (chains[2] + chains[3]); }
};

// Two passes, of which the second finds its values in the L1 cache. What the distances from the
// first mean add up to is that mean's rounding error, which corrects both results.
template <class Value, class ForEach, class Reduce>
inline void moments(float count, bool centred, ForEach for_each, Reduce reduce, Value& mean,
                    Value& squares) {
  Sum values, distances, products;
  if (!centred) {
    for_each(true, [&](auto chain, Vector x, auto) { products.chains[chain] += x * x; });
    mean = Value{};
    squares = reduce(products.total());
    return;
  }
  const float share = 1 / count;
  for_each(true, [&](auto chain, Vector x, auto) { values.chains[chain] += x; });
  const Value rough = reduce(values.total()) * share;
  for_each(false, [&](auto chain, Vector x, auto access) {
    const Vector distance = access.keep(x - rough);
    distances.chains[chain] += distance;
    products.chains[chain] += distance * distance;
  });
  const Value error = reduce(distances.total()) * share;
  mean = rough + error;
  squares = reduce(products.total()) - error * count * error;
  squares = squares < 0 ? Value{} : squares;
}

__attribute__((flatten)) void row_moments(const Rows& given, bool centred, float* means,
                                          float* squares) {
  const Rows rows = given;
  const int64_t whole = rows.length / kLanes;
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* values = rows.values + row * rows.pitch;
    const auto for_each = [&](bool fetches, auto add) {
      in_chains(whole, [&](auto chain, int64_t i) {
        if (fetches) {
          prefetch(values, i * kLanes + rows.ahead);
        }
        add(chain, get(values + i * kLanes), WholeVector{});
      });
      for_each_vector(whole * kLanes, rows.length,
                      [&](int64_t i, auto access) { add(0, access.read(values + i), access); });
    };
    const auto reduce = [](Vector sums) { return sum_of_lanes(sums); };
    moments(rows.length, centred, for_each, reduce, means[row], squares[row]);
  }
}

__attribute__((flatten)) void column_moments(const Rows& given, bool centred, float* means,
                                             float* squares) {
  const Rows rows = given;
  for_each_vector(0, rows.length, [&](int64_t column, auto access) {
    const auto for_each = [&](bool fetches, auto add) {
      in_chains(rows.count, [&](auto chain, int64_t row) {
        const float* values = rows.values + row * rows.pitch + column;
        if (fetches) {
          prefetch(values, rows.ahead);
        }
        add(chain, access.read(values), WholeVector{});
      });
    };
    Vector mean, square;
    moments(rows.count, centred, for_each, [](Vector sums) { return sums; }, mean, square);
    access.write(means + column, mean);
    access.write(squares + column, square);
  });
}

__attribute__((flatten)) void normalize(const Rows& given_source, const Normalization& given,
                                        const Rows& given_target) {
  const Rows source = given_source, target = given_target;
  const Normalization how = given;
  with_activation(how.activation, how.slope, [&](auto activate) {
    for (int64_t row = 0; row < source.count; ++row) {
      const float* from = source.values + row * source.pitch;
      float* to = target.values + row * target.pitch;
      for_each_vector(0, source.length, [&](int64_t i, auto access) {
        const auto at = [&](const Coefficient& coefficient) {
          const float* values = coefficient.values + row * coefficient.pitch;
          return coefficient.along_row ? access.read(values + i) : splat(*values);
        };
        prefetch(from, i + source.ahead);
        Vector value = (access.read(from + i) - at(how.mean)) * at(how.factor);
        value = value * at(how.scale) + at(how.shift);
        if (how.residual.values != nullptr) {
          value += at(how.residual);
        }
        access.write(to + i, activate(value));
      });
    }
  });
}

}  // namespace
}  // namespace voxconv::cpu
