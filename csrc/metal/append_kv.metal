// Writes keys and values into their slots of a paged KV cache. A simdgroup has 32 numbers of one head.

// k and v are [tokens, heads, head_dim], and the pool is [2 or 1, heads, slots, row].
struct AppendArguments {
  Layout k, v, pool;
  long heads;
  long head_dim;
  long slots;
};

kernel void append_kv(const device uchar* k [[buffer(0)]], const device uchar* v [[buffer(1)]],
                      const device long* slots [[buffer(2)]], device uchar* pool [[buffer(3)]],
                      constant AppendArguments& args [[buffer(4)]], uint3 at [[thread_position_in_grid]]) {
  const long slot = slots[at.z];
  if (slot < 0 || slot >= args.slots) return;
  const uint is_value = at.y / uint(args.heads), head = at.y % uint(args.heads);
  const long row = offset_of(args.pool, is_value, head, slot);
  float x = 0.0f;
  if (at.x < args.head_dim) {
    x = is_value != 0 ? load(v, args.v.type, offset_of(args.v, at.z, head, at.x))
                      : load(k, args.k.type, offset_of(args.k, at.z, head, at.x));
  }
  if (args.pool.type != kQ8_0) {
    if (at.x < args.head_dim) store(pool, args.pool.type, row + at.x, x);
    return;
  }
  const float scale = rounded(value_of(simd_max(key_of(abs(x)))) / 127.0f, kF16), in_units = x * (1.0f / scale);
  const int code = isfinite(in_units) ? int(round(clamp(in_units, -127.0f, 127.0f))) : 0;
  device uchar* block = pool + row + at.x / kQ8Block * kQ8BlockBytes;
  if (at.x % kQ8Block == 0) store(block, kF16, 0, scale);
  block[2 + at.x % kQ8Block] = uchar(code & 0xff);
}
