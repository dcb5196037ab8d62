// What both convolution kernels share: the operands of one piece, the padding, and the epilogue.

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
    value += read_output(i);
  }
  write_output(i, activate(value, piece.activation, piece.slope));
}
