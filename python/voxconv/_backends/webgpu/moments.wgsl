// A norm's statistics, as means and centred sums of squares that are merged in a fixed tree.
//
// The input is [set][element][lane]. `measure` takes runs of the elements of each set and lane, and
// `merge` then takes runs of what came before, until one result is left for each group.

struct Job {
  rows: u32,    // Sets times lanes, for `measure`.
  length: u32,  // Of a row.
  runs: u32,    // In a row, each of RUN or fewer.
  lanes: u32,
  centred: u32,
  is_l2: u32,
  eps: f32,
}

struct Moments {
  count: f32,
  mean: f32,
  squares: f32,
  factor: f32,
}

const RUN = 64u;

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;  // Moments, [row][run].

// Chan's rule, as in cpp/common/norm.h.
fn merged(a: Moments, b: Moments) -> Moments {
  let count = a.count + b.count;
  let share = b.count / count;
  let distance = b.mean - a.mean;
  let squares = a.squares + (b.squares + distance * (a.count * share) * distance);
  return Moments(count, a.mean + distance * share, squares, 0.0);
}

fn store(row: u32, run: u32, moments: Moments) {
  var size = sqrt(moments.squares / moments.count + job.eps);
  if job.is_l2 != 0u {
    size = sqrt(moments.squares);
    size = select(size, job.eps, size < job.eps);
  }
  let words = bitcast<vec4u>(vec4f(moments.count, moments.mean, moments.squares, 1.0 / size));
  for (var word = 0u; word < 4u; word++) {
    output[4u * (row * job.runs + run) + word] = words[word];
  }
}

@compute @workgroup_size(256)
fn measure(@builtin(global_invocation_id) id: vec3u) {
  // Neighbouring invocations read neighbouring lanes.
  let lane = id.x % job.lanes;
  let run = id.x / job.lanes % job.runs;
  let set_number = id.x / job.lanes / job.runs;
  let row = set_number * job.lanes + lane;
  if row >= job.rows {
    return;
  }
  let first = (set_number * job.length + run * RUN) * job.lanes + lane;
  let count = min(RUN, job.length - run * RUN);
  // The second pass also adds up the distances, which is the first one's rounding error.
  var rough = 0.0;
  for (var i = 0u; i < count * job.centred; i++) {
    rough += read_input(first + i * job.lanes);
  }
  rough /= f32(count);
  var sums = vec2f();
  for (var i = 0u; i < count; i++) {
    let distance = read_input(first + i * job.lanes) - rough;
    sums += vec2f(distance, distance * distance);
  }
  let error = select(0.0, sums.x / f32(count), job.centred != 0u);
  store(row, run, Moments(f32(count), rough + error, abs(sums.y - error * f32(count) * error), 0.0));
}

fn read_moments(i: u32) -> Moments {
  let words = bitcast<vec3f>(vec3u(input[4u * i], input[4u * i + 1u], input[4u * i + 2u]));
  return Moments(words.x, words.y, words.z, 0.0);
}

// Here the input is Moments too, [row][element].
@compute @workgroup_size(256)
fn merge(@builtin(global_invocation_id) id: vec3u) {
  let row = id.x / job.runs;
  let run = id.x % job.runs;
  if row >= job.rows {
    return;
  }
  let first = row * job.length + run * RUN;
  var total = read_moments(first);
  for (var i = 1u; i < min(RUN, job.length - run * RUN); i++) {
    total = merged(total, read_moments(first + i));
  }
  store(row, run, total);
}
