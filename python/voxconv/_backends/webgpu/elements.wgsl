// What every kernel has: the element types, and the activations.
//
// The constants INPUT_TYPE and OUTPUT_TYPE are put in front of this. The 16-bit types are converted
// by hand, because WGSL's own conversions may flush small values and may round towards zero. Each
// kernel declares `input` and `output`, as arrays of words.

const FLOAT16 = 0u;
const BFLOAT16 = 1u;
const FLOAT32 = 2u;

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

fn read_output(i: u32) -> vec4f {
  if OUTPUT_TYPE == FLOAT32 {
    return bitcast<vec4f>(
        vec4u(output[4u * i], output[4u * i + 1u], output[4u * i + 2u], output[4u * i + 3u]));
  }
  return widen_quad(output[2u * i], output[2u * i + 1u], OUTPUT_TYPE);
}

fn write_output(i: u32, value: vec4f) {
  if OUTPUT_TYPE == FLOAT32 {
    for (var lane = 0u; lane < 4u; lane++) {
      output[4u * i + lane] = bitcast<u32>(value[lane]);
    }
  } else {
    output[2u * i] = narrow(value.x) | (narrow(value.y) << 16u);
    output[2u * i + 1u] = narrow(value.z) | (narrow(value.w) << 16u);
  }
}

fn sigmoid(x: vec4f) -> vec4f {
  let small = exp(-abs(x));
  return select(vec4f(1.0), small, x < vec4f()) / (1.0 + small);
}

// The probability that a unit normal lies below x, by the fit of erfc in the CPU's activation.h.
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

fn activate(x: vec4f, activation: u32, slope: f32) -> vec4f {
  switch activation {
    case 1u: { return relu(x); }
    case 2u: { return select(x, x * slope, x < vec4f()); }
    case 3u: { return x * sigmoid(x); }
    case 4u: { return x * normal_below(x); }
    case 5u: {
      let bounded = clamp(x, vec4f(-20.0), vec4f(20.0));
      return x * sigmoid(1.59576912 * (bounded + 0.044715 * bounded * bounded * bounded));
    }
    default: { return x; }
  }
}
