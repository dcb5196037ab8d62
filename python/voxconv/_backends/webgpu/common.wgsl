// What both kernels share: the operands of one piece, the padding, and the epilogue.
//
// The constants INPUT_TYPE and OUTPUT_TYPE are put in front of this. The 16-bit types are converted
// by hand, because WGSL's own conversions may flush small values and may round towards zero.

const FLOAT16 = 0u;
const BFLOAT16 = 1u;
const FLOAT32 = 2u;

// staging.py writes these, in this order.
struct Piece {
  positions: u32,
  outputs_z: u32,
  outputs_p: u32,
  outputs_q: u32,
  filter_t: u32,
  filter_r: u32,
  filter_s: u32,
  sample_elements: u32,  // Of the input.
  group_channels: u32,
  group_filters: u32,
  filters: u32,
  quads: u32,       // Of filters, in a row of the weight and of the output.
  first_term: u32,  // The terms of a sum run over the taps, and within each over the channels.
  end_term: u32,
  has_residual: u32,
  activation: u32,
  alpha: f32,
  slope: f32,
}

@group(0) @binding(0) var<uniform> piece: Piece;
// For each axis, output and tap: the offset in `input` that it adds, or -1 in zero padding.
@group(0) @binding(1) var<storage, read> offsets: array<i32>;
@group(0) @binding(2) var<storage, read> input: array<u32>;    // [n][d][h][w][channel]
@group(0) @binding(3) var<storage, read> weight: array<u32>;   // [term][filter]
@group(0) @binding(4) var<storage, read> bias: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> output: array<u32>;  // It starts as the residual.
@group(0) @binding(6) var<storage, read_write> partial_sums: array<vec4f>;

fn widen(bits: u32, kind: u32) -> f32 {
  if kind == BFLOAT16 {
    return bitcast<f32>(bits << 16u);
  }
  let magnitude = bits & 0x7fffu;
  var widened = (magnitude << 13u) + ((127u - 15u) << 23u);
  widened |= select(0u, 0x7f800000u, magnitude >= 0x7c00u);
  widened = select(widened, bitcast<u32>(f32(magnitude) * 0x1p-24f), magnitude < 0x0400u);
  return bitcast<f32>(widened | ((bits & 0x8000u) << 16u));
}

fn widen_quad(low: u32, high: u32, kind: u32) -> vec4f {
  return vec4f(widen(low, kind), widen(low >> 16u, kind), widen(high, kind), widen(high >> 16u, kind));
}

// Drops the low `count` bits, rounding to nearest with ties to even.
fn shift_to_nearest(bits: u32, count: u32) -> u32 {
  return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn narrow(value: f32) -> u32 {
  let bits = bitcast<u32>(value);
  let magnitude = bits & 0x7fffffffu;
  if magnitude > 0x7f800000u {
    return 0x7fffu;
  }
  if OUTPUT_TYPE == BFLOAT16 {
    return shift_to_nearest(bits, 16u);
  }
  let exponent = magnitude >> 23u;
  var narrowed = min(shift_to_nearest(magnitude - ((127u - 15u) << 23u), 13u), 0x7c00u);
  if exponent < 127u - 14u {
    narrowed = shift_to_nearest((magnitude & 0x7fffffu) | 0x800000u, min(126u - exponent, 25u));
  }
  return narrowed | ((bits >> 16u) & 0x8000u);
}

fn read_input(index: u32) -> f32 {
  if INPUT_TYPE == FLOAT32 {
    return bitcast<f32>(input[index]);
  }
  return widen(input[index / 2u] >> (16u * (index % 2u)), INPUT_TYPE);
}

fn read_weights(term: u32, quad: u32) -> vec4f {
  let i = term * piece.quads + quad;
  if INPUT_TYPE == FLOAT32 {
    return bitcast<vec4f>(
        vec4u(weight[4u * i], weight[4u * i + 1u], weight[4u * i + 2u], weight[4u * i + 3u]));
  }
  return widen_quad(weight[2u * i], weight[2u * i + 1u], INPUT_TYPE);
}

// Where one output position's entries start in `offsets`, and its sample in `input`.
struct Position {
  entries: vec3u,
  start: u32,
}

fn locate(position: u32) -> Position {
  let q = position % piece.outputs_q;
  let line = position / piece.outputs_q;
  let p = line % piece.outputs_p;
  let plane = line / piece.outputs_p;
  let first_of_h = piece.outputs_z * piece.filter_t;
  let first_of_w = first_of_h + piece.outputs_p * piece.filter_r;
  let entries = vec3u(plane % piece.outputs_z * piece.filter_t, first_of_h + p * piece.filter_r,
                      first_of_w + q * piece.filter_s);
  return Position(entries, plane / piece.outputs_z * piece.sample_elements);
}

fn split_tap(tap: u32) -> vec3u {
  let line = tap / piece.filter_s;
  return vec3u(line / piece.filter_r, line % piece.filter_r, tap % piece.filter_s);
}

// The first channel of the voxel under a tap, or -1 in zero padding.
fn find_voxel(position: Position, tap: vec3u) -> i32 {
  let entries = position.entries + tap;
  let d = offsets[entries.x];
  let h = offsets[entries.y];
  let w = offsets[entries.z];
  return select(i32(position.start) + d + h + w, -1, (d | h | w) < 0);
}

fn sigmoid(x: vec4f) -> vec4f {
  let small = exp(-abs(x));
  return select(vec4f(1.0), small, x < vec4f()) / (1.0 + small);
}

// The probability that a unit normal lies below x, by the fit of erfc in cpp/cpu/microkernels/finish.h.
fn normal_below(x: vec4f) -> vec4f {
  let size = min(abs(x), vec4f(20.0));
  let t = 1.0 / (1.0 + 0.353553391 * size);
  var fit = 0.289446086 - 0.0601087064 * t;
  fit = ((fit * t - 0.496829569) * t + 0.288515151) * t - 0.0333990194;
  fit = (((fit * t + 0.205360427) * t + 0.242479384) * t + 0.282453835) * t + 0.282082349;
  let tail = 0.5 * t * fit * exp(-0.5 * size * size);
  return select(1.0 - tail, tail, x < vec4f());
}

// By the bits: a compiler may turn a comparison with zero into max(x, 0), which drops a NaN.
fn relu(x: vec4f) -> vec4f {
  let bits = bitcast<vec4u>(x);
  let is_negative = bits - 0x80000000u <= vec4u(0x7f800000u);
  return bitcast<vec4f>(select(bits, vec4u(), is_negative));
}

fn activate(x: vec4f) -> vec4f {
  switch piece.activation {
    case 1u: { return relu(x); }
    case 2u: { return select(x, x * piece.slope, x < vec4f()); }
    case 3u: { return x * sigmoid(x); }
    case 4u: { return x * normal_below(x); }
    case 5u: {
      let bounded = clamp(x, vec4f(-20.0), vec4f(20.0));
      return x * sigmoid(1.59576912 * (bounded + 0.044715 * bounded * bounded * bounded));
    }
    default: { return x; }
  }
}

fn read_residual(i: u32) -> vec4f {
  if OUTPUT_TYPE == FLOAT32 {
    return bitcast<vec4f>(
        vec4u(output[4u * i], output[4u * i + 1u], output[4u * i + 2u], output[4u * i + 3u]));
  }
  return widen_quad(output[2u * i], output[2u * i + 1u], OUTPUT_TYPE);
}

// Takes four filters' sums over this dispatch's terms. After the last of those, it stores them.
fn finish(position: u32, quad: u32, sums: vec4f) {
  let i = position * piece.quads + quad;
  var value = sums;
  if piece.first_term > 0u {
    value += partial_sums[i];
  }
  if piece.end_term < piece.filter_t * piece.filter_r * piece.filter_s * piece.group_channels {
    partial_sums[i] = value;
    return;
  }
  value = piece.alpha * value + bias[quad];
  if piece.has_residual != 0u {
    value += read_residual(i);
  }
  value = activate(value);
  if OUTPUT_TYPE == FLOAT32 {
    for (var lane = 0u; lane < 4u; lane++) {
      output[4u * i + lane] = bitcast<u32>(value[lane]);
    }
  } else {
    output[2u * i] = narrow(value.x) | (narrow(value.y) << 16u);
    output[2u * i + 1u] = narrow(value.z) | (narrow(value.w) << 16u);
  }
}
