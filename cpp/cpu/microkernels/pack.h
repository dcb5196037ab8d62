// Transposes filters and transforms them in registers. On few positions, this is most of a layer.
#pragma once

#include "cpu/microkernels/copy.h"
#include "cpu/microkernels/transform.h"

namespace voxconv::cpu {
namespace {

using WeightTransformer = Transformer<0, &Winograd::weight>;
constexpr int kAxisTaps = WeightTransformer::kMatrix.columns;
constexpr int kAxisPoints = WeightTransformer::kMatrix.rows;
constexpr int kPlaneTaps = kAxisTaps * kAxisTaps;
constexpr int kPlanePoints = kAxisPoints * kAxisPoints;

// Calls write(point, its weights), for the taps that read(tap) gives.
template <class Read, class Write>
inline void transform_plane(Read read, Write write) {
  Vector rows[kAxisTaps][kAxisPoints];
  unrolled<kAxisTaps>([&](auto r) {
    WeightTransformer::times([&](int s) { return read(r * kAxisTaps + s); },
                             [&](int w, Vector values) { rows[r][w] = values; });
  });
  unrolled<kAxisPoints>([&](auto w) {
    WeightTransformer::times([&](int r) { return rows[r][w]; },
                             [&](int h, Vector values) { write(h * kAxisPoints + w, values); });
  });
}

// The same for three planes, of which plane(t, write) transforms one.
template <class Plane, class Write>
inline void transform_cube(Plane plane, Write write) {
  Vector planes[kAxisTaps][kPlanePoints];
  for (int t = 0; t < kAxisTaps; ++t) {
    plane(t, [&](int point, Vector values) { planes[t][point] = values; });
  }
  for (int point = 0; point < kPlanePoints; ++point) {
    WeightTransformer::times(
        [&](int t) { return planes[t][point]; },
        [&](int d, Vector values) { write(d * kPlanePoints + point, values); });
  }
}

template <class Format>
inline void read_plane(const typename Format::Bits* first, int64_t filter_step,
                       Vector (&taps)[kPlaneTaps]) {
  unrolled<ceil_div(kPlaneTaps, kQuad)>([&](auto quad) {
    constexpr int kFirst = (quad + 1) * kQuad < kPlaneTaps ? quad * kQuad : kPlaneTaps - kQuad;
    transpose<Format>(first + kFirst, filter_step, [&](int i, Vector values) {
      if (kFirst + i >= quad * kQuad) {
        taps[kFirst + i] = values;
      }
    });
  });
}

// Memory is slow to serve a vector of filters side by side. So while one is read, the next is
// fetched filter by filter. After a panel's last vector comes its first, in the next channels.
template <class Bits>
class NextFilters {
 public:
  NextFilters(const FilterPlanes& job, const Bits* weight, int filter)
      : weight_(weight),
        filter_step_(job.filter_step),
        length_(job.channels * job.channel_step),
        start_(filter + kLanes < job.width ? (filter + kLanes) * filter_step_ : length_),
        lines_(ceil_div<int64_t>(kLanes * job.channel_step, job.planes * kLine)) {}

  void fetch_share_of_a_plane() {
    for (int64_t line = 0; line < lines_; ++line) {
      prefetch<2>(weight_, start_ + done_);
      if ((done_ += kLine) >= length_) {
        start_ += filter_step_;
        done_ = 0;
      }
    }
  }

 private:
  static constexpr int kLine = kLineFloats * sizeof(float) / sizeof(Bits);

  const Bits* weight_;
  int64_t filter_step_, length_, start_, lines_, done_ = 0;
};

template <class Format, bool kTransformsDepth>
__attribute__((flatten)) void pack_planes_as(const FilterPlanes job,
                                             const typename Format::Bits* weight, float* panel) {
  for (int filter = 0; filter < job.width; filter += kLanes) {
    NextFilters next(job, weight, filter);
    for (int channel = 0; channel < job.channels; ++channel) {
      const auto* taps = weight + filter * job.filter_step + channel * job.channel_step;
      const auto plane = [&](int t, auto write) {
        next.fetch_share_of_a_plane();
        Vector read[kPlaneTaps];
        read_plane<Format>(taps + t * kPlaneTaps, job.filter_step, read);
        transform_plane([&](int tap) { return read[tap]; }, write);
      };
      const auto store = [&](int row, int point, Vector values) {
        put(panel + point * job.point_step + row * job.width + filter, values);
      };
      if constexpr (kTransformsDepth) {
        transform_cube(plane, [&](int point, Vector values) { store(channel, point, values); });
      } else {
        // The rows are [chunk][tap][channel].
        const int chunk = channel - channel % kLineFloats;
        const int size = job.channels - chunk < kLineFloats ? job.channels - chunk : kLineFloats;
        for (int t = 0; t < job.planes; ++t) {
          const int row = chunk * job.planes + t * size + channel - chunk;
          plane(t, [&](int point, Vector values) { store(row, point, values); });
        }
      }
    }
  }
}

void pack_planes(const FilterPlanes& job, const void* weight, float* panel) {
  with_format(job.dtype, [&]<class Format>(Format) {
    const auto pack =
        job.transforms_depth ? pack_planes_as<Format, true> : pack_planes_as<Format, false>;
    pack(job, static_cast<const typename Format::Bits*>(weight), panel);
  });
}

__attribute__((flatten)) void transform_planes(const GatheredPlanes& given, float* panel) {
  const GatheredPlanes job = given;
  for (int64_t i = 0; i < job.floats; i += kLanes) {
    const auto plane = [&](int t, auto write) {
      const float* taps = job.taps + t * kPlaneTaps * job.floats + i;
      transform_plane([&](int tap) { return get(taps + tap * job.floats); }, write);
    };
    const auto store_at = [&](int t) {
      return [first = panel + t * job.floats + i, &job](int point, Vector values) {
        put(first + point * job.point_step, values);
      };
    };
    if (job.transforms_depth) {
      transform_cube(plane, store_at(0));
      continue;
    }
    for (int t = 0; t < job.planes; ++t) {
      plane(t, store_at(t));
    }
  }
}

}  // namespace
}  // namespace voxconv::cpu
