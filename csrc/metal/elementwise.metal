// Holds the kernels in which a thread needs no other: activations, gates, sums, copies, RoPE and uploads.

// The tensors have three dimensions, with any strides.
struct ElementwiseArguments {
  Layout x, up, addend, out_scale, out;
  long function;
  long is_clamped;  // If set, gpt-oss's SwiGLU takes the function's place.
  long rounding;
};

struct ElementwiseNumbers {
  float x_scale;
  float scale;
  float limit;
};

// Computes (scale * function(x_scale * x) * up + addend) * out_scale.
kernel void elementwise(const device uchar* x [[buffer(0)]], const device uchar* up [[buffer(1)]],
                        const device uchar* addend [[buffer(2)]], const device uchar* out_scale [[buffer(3)]],
                        device uchar* out [[buffer(4)]], constant ElementwiseArguments& args [[buffer(5)]],
                        constant ElementwiseNumbers& numbers [[buffer(6)]], uint3 at [[thread_position_in_grid]]) {
  float value = load(x, args.x.type, offset_of(args.x, at.z, at.y, at.x));
  const float factor = load_or(up, args.up.type, offset_of(args.up, at.z, at.y, at.x), 1.0f);
  if (args.is_clamped != 0) {
    const float limit = numbers.limit;
    value = value > limit ? limit : value;  // Unlike min and clamp, these forms keep NaN.
    value *= sigmoid(numbers.x_scale * value) * ((factor > limit ? limit : factor < -limit ? -limit : factor) + 1.0f);
  } else {
    value = numbers.scale * activate(args.function, numbers.x_scale * value) * factor;
  }
  value += load_or(addend, args.addend.type, offset_of(args.addend, at.z, at.y, at.x), -0.0f);
  value *= load_or(out_scale, args.out_scale.type, 0, 1.0f);
  store(out, args.out.type, offset_of(args.out, at.z, at.y, at.x), rounded(value, args.rounding));
}

// x and out are [batch, tokens, heads, head_dim], the tables [positions, pairs], and the positions [batch, tokens].
struct RopeArguments {
  Layout x, cos, sin, out;
  long tokens;
  long pairs;
  long table_rows;
  long has_positions;
  long first_position;
  long reads_neighbours;  // If set, a pair's members are neighbours, and otherwise `pairs` apart.
  long writes_neighbours;
};

// A thread rotates one pair, or copies one of the elements after the pairs. A position outside the tables gives NaN.
kernel void rope(const device uchar* x [[buffer(0)]], const device uchar* cosines [[buffer(1)]],
                 const device uchar* sines [[buffer(2)]], const device long* positions [[buffer(3)]],
                 device uchar* out [[buffer(4)]], constant RopeArguments& args [[buffer(5)]],
                 uint3 at [[thread_position_in_grid]]) {
  const uint item = at.z / uint(args.tokens), token = at.z % uint(args.tokens);
  const long position = args.has_positions != 0 ? positions[at.z] : args.first_position + token;
  const bool is_valid = position >= 0 && position < args.table_rows;
  const long from = offset_of(args.x, item, token, at.y), to = offset_of(args.out, item, token, at.y), pair = at.x;
  if (pair >= args.pairs) {
    store(out, args.out.type, to + args.pairs + pair, is_valid ? load(x, args.x.type, from + args.pairs + pair) : NAN);
    return;
  }
  const float c = is_valid ? load(cosines, args.cos.type, offset_of(args.cos, position, pair, 0)) : NAN;
  const float s = is_valid ? load(sines, args.sin.type, offset_of(args.sin, position, pair, 0)) : NAN;
  const float a = load(x, args.x.type, from + (args.reads_neighbours != 0 ? 2 * pair : pair));
  const float b = load(x, args.x.type, from + (args.reads_neighbours != 0 ? 2 * pair + 1 : pair + args.pairs));
  store(out, args.out.type, to + (args.writes_neighbours != 0 ? 2 * pair : pair), a * c - b * s);
  store(out, args.out.type, to + (args.writes_neighbours != 0 ? 2 * pair + 1 : pair + args.pairs), a * s + b * c);
}

// The numbers travel in the command buffer, so the host need not wait as it does for a copy.
kernel void upload(device long* out [[buffer(0)]], constant long* numbers [[buffer(1)]],
                   uint3 at [[thread_position_in_grid]]) {
  out[at.x] = numbers[at.x];
}
