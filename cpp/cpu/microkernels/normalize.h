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

constexpr int kChains = 4;  // Of dependent instructions, so that none waits for the one before it.

// Calls visit(first, count) for runs of rows, with the count as a constant. Going along a few rows
// at a time shares out the branches, and still reads memory nearly in order however long rows are.
template <class Visit>
inline void for_each_band(int64_t rows, Visit visit) {
  int64_t row = 0;
  for (; row + kChains <= rows; row += kChains) {
    visit(row, std::integral_constant<int, kChains>{});
  }
  for (; row < rows; ++row) {
    visit(row, std::integral_constant<int, 1>{});
  }
}

struct Distances {
  Vector sums{};
  Vector squares{};

  void add(Vector distance) {
    sums += distance;
    squares += distance * distance;
  }
};

__attribute__((flatten)) void row_distances(const Rows& given, const float* centres, float* sums,
                                            float* squares) {
  const Rows rows = given;
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* values = rows.values + row * rows.pitch;
    const float centre = centres[row];
    Distances chains[kChains];
    const auto add = [&](Distances& chain, int64_t i, auto access) {
      prefetch(values, i + rows.ahead);
      chain.add(access.keep(access.read(values + i) - centre));
    };
    int64_t done = 0;
    for (; done + kChains * kLanes <= rows.length; done += kChains * kLanes) {
      unrolled<kChains>([&](auto c) { add(chains[c], done + c * kLanes, WholeVector{}); });
    }
    for_each_vector(done, rows.length, [&](int64_t i, auto access) { add(chains[0], i, access); });
    const auto total = [&](Vector Distances::* which) {
      return (chains[0].*which + chains[1].*which) + (chains[2].*which + chains[3].*which);
    };
    const Vector none{};
    const auto both =
        sums_of_lanes(total(&Distances::sums), total(&Distances::squares), none, none);
    sums[row] = both[0];
    squares[row] = both[1];
  }
}

__attribute__((flatten)) void column_distances(const Rows& given, const float* centres, float* sums,
                                               float* squares) {
  const Rows rows = given;
  for_each_band(rows.count, [&](int64_t first, auto count) {
    for_each_vector(0, rows.length, [&](int64_t i, auto access) {
      const Vector centre = get(centres + i);
      Distances own;
      unrolled<count>([&](auto row) {
        const float* values = rows.values + (first + row) * rows.pitch + i;
        prefetch(values, rows.ahead);
        own.add(access.read(values) - centre);
      });
      put(sums + i, first == 0 ? own.sums : own.sums + get(sums + i));
      put(squares + i, first == 0 ? own.squares : own.squares + get(squares + i));
    });
  });
}

// One vector from each of a band's rows.
template <int kRows, class Access>
struct Band {
  // Calls visit(row, the coefficient there).
  template <class Visit>
  void read(const Coefficient& coefficient, Visit visit) const {
    const float* start = coefficient.values + first * coefficient.pitch;
    if (coefficient.along_row) {
      unrolled<kRows>(
          [&](auto row) { visit(row, access.read(start + row * coefficient.pitch + column)); });
    } else {
      unrolled<kRows>([&](auto row) { visit(row, splat(start[row * coefficient.pitch])); });
    }
  }

  int64_t first, column;
  Access access;
};

// Tiles decide which of the two loops below meets a value, so they must round alike.
inline Vector scale_and_shift(Vector value, Vector scale, Vector shift) {
  add_product(shift, value, scale);
  return shift;
}

inline void normalize_by_bands(const Rows source, const Normalization how, const Rows target) {
  for_each_band(source.count, [&](int64_t first, auto count) {
    for_each_vector(0, source.length, [&](int64_t i, auto access) {
      const Band<count, decltype(access)> band{first, i, access};
      Vector values[count.value], scales[count.value];
      unrolled<count>([&](auto row) {
        const float* from = source.values + (first + row) * source.pitch + i;
        prefetch(from, source.ahead);
        values[row] = access.read(from);
      });
      band.read(how.mean, [&](int row, Vector mean) { values[row] -= mean; });
      band.read(how.factor, [&](int row, Vector factor) { values[row] *= factor; });
      band.read(how.scale, [&](int row, Vector scale) { scales[row] = scale; });
      band.read(how.shift, [&](int row, Vector shift) {
        values[row] = scale_and_shift(values[row], scales[row], shift);
      });
      if (how.residual.values != nullptr) {
        band.read(how.residual, [&](int row, Vector residual) { values[row] += residual; });
      }
      with_activation(how.activation, how.slope, [&](auto activate) {
        unrolled<count>([&](auto row) { values[row] = activate(values[row]); });
      });
      unrolled<count>([&](auto row) {
        float* to = target.values + (first + row) * target.pitch + i;
        prefetch(to, target.ahead);
        access.write(to, values[row]);
      });
    });
  });
}

// Where no coefficient changes down a column, they all stay in registers.
inline void normalize_by_columns(const Rows source, const Normalization how, const Rows target) {
  with_activation(how.activation, how.slope, [&](auto activate) {
    for_each_vector(0, source.length, [&](int64_t i, auto access) {
      const auto read = [&](const Coefficient& coefficient) {
        return coefficient.along_row ? access.read(coefficient.values + i)
                                     : splat(*coefficient.values);
      };
      const Vector mean = read(how.mean), factor = read(how.factor);
      const Vector scale = read(how.scale), shift = read(how.shift);
      for (int64_t row = 0; row < source.count; ++row) {
        const float* from = source.values + row * source.pitch + i;
        prefetch(from, source.ahead);
        const Vector value = scale_and_shift((access.read(from) - mean) * factor, scale, shift);
        access.write(target.values + row * target.pitch + i, activate(value));
      }
    });
  });
}

__attribute__((flatten)) void normalize(const Rows& source, const Normalization& how,
                                        const Rows& target) {
  const bool has_even_columns =
      (how.mean.pitch | how.factor.pitch | how.scale.pitch | how.shift.pitch) == 0;
  // Memory that is still to be fetched had better be written in order.
  if (has_even_columns && how.residual.values == nullptr && target.ahead == 0) {
    normalize_by_columns(source, how, target);
  } else {
    normalize_by_bands(source, how, target);
  }
}

}  // namespace
}  // namespace voxconv::cpu
