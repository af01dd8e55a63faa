// Runs a short causal convolution. A thread has one channel and one run of tokens.
//
// A run is at least as long as the kernel reaches back. So only the first run reads the state, and since that run also
// writes the final state, the two may be one tensor.

// x and out are [batch, tokens, channels], the states [batch, channels, state_tokens], and the weight [channels,
// width].
struct ConvArguments {
  Layout x, weight, bias, state, final_state, out;
  long tokens;
  long run;
  long width;
  long dilation;
  long state_tokens;
  long activation;
  long is_in_place;  // If set, the state is read from final_state, since Metal takes buffers not to overlap.
  long rounding;     // x is rounded to this type first.
};

inline float input_at(const device uchar* x, const device uchar* state, constant ConvArguments& args, uint3 at,
                      long token) {
  if (token >= 0) return rounded(load(x, args.x.type, offset_of(args.x, at.z, token, at.x)), args.rounding);
  return load_or(state, args.state.type, offset_of(args.state, at.z, at.x, args.state_tokens + token), 0.0f);
}

kernel void causal_conv1d(const device uchar* x [[buffer(0)]], const device uchar* weight [[buffer(1)]],
                          const device uchar* bias [[buffer(2)]], const device uchar* initial [[buffer(3)]],
                          device uchar* final_state [[buffer(4)]], device uchar* out [[buffer(5)]],
                          constant ConvArguments& args [[buffer(6)]], uint3 at [[thread_position_in_grid]]) {
  const device uchar* state = args.is_in_place != 0 ? final_state : initial;
  const long first = at.y * args.run, end = min(first + args.run, args.tokens);
  for (long token = first; token < end; ++token) {
    float sum = load_or(bias, args.bias.type, at.x, 0.0f);
    for (long tap = 0; tap < args.width; ++tap) {
      const float input = input_at(x, state, args, at, token - (args.width - 1 - tap) * args.dilation);
      sum += load(weight, args.weight.type, offset_of(args.weight, at.x, tap, 0)) * input;
    }
    store(out, args.out.type, offset_of(args.out, at.z, token, at.x), activate(args.activation, sum));
  }
  for (long i = 0; i < args.state_tokens && at.y == 0; ++i) {
    const float input = input_at(x, state, args, at, args.tokens - args.state_tokens + i);
    store(final_state, args.final_state.type, offset_of(args.final_state, at.z, at.x, i), input);
  }
}
