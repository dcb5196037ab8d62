// Normalises, scales, shifts, adds a residual and activates. Each invocation takes four neighbouring
// channels of one position.

struct Job {
  extents: vec4u,  // N, D, H and W.
  channels: u32,
  quads: u32,  // Of channels, in a row of the output.
  own_statistics: u32,  // Whether `statistics` has each position's.
  has_residual: u32,
  activation: u32,
  slope: f32,
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input: array<u32>;  // [n][d][h][w][channel]
// For each index along N, D, H, W and the channels in turn: what it adds to the places of the mean,
// the factor, the scale and the shift in `coefficients`.
@group(0) @binding(2) var<storage, read> offsets: array<vec4u>;
@group(0) @binding(3) var<storage, read> coefficients: array<f32>;
@group(0) @binding(4) var<storage, read> statistics: array<vec4f>;  // As moments.wgsl writes them.
@group(0) @binding(5) var<storage, read_write> output: array<u32>;  // It starts as the residual.

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let position = id.x / job.quads;
  let extents = job.extents;
  let line = position / extents.w;
  let frame = line / extents.z;
  let sample = frame / extents.y;
  if sample >= extents.x {
    return;
  }
  let starts = vec4u(0u, extents.x, extents.x + extents.y, extents.x + extents.y + extents.z);
  let entries = starts + vec4u(sample, frame % extents.y, line % extents.z, position % extents.w);
  let places = offsets[entries.x] + offsets[entries.y] + offsets[entries.z] + offsets[entries.w];

  var value = vec4f();
  for (var lane = 0u; lane < 4u; lane++) {
    let channel = min(4u * (id.x % job.quads) + lane, job.channels - 1u);
    let at = places + offsets[starts.w + extents.w + channel];
    var own = vec2f(coefficients[at.x], coefficients[at.y]);
    if job.own_statistics != 0u {
      own = statistics[position].yw;
    }
    let normalised = (read_input(position * job.channels + channel) - own.x) * own.y;
    value[lane] = normalised * coefficients[at.z] + coefficients[at.w];
  }
  if job.has_residual != 0u {
    value += read_output(id.x);
  }
  write_output(id.x, activate(value, job.activation, job.slope));
}
