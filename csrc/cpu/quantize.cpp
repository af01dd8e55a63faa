// Round-to-nearest quantizers. They choose scales and break ties as ggml does, so that both write the same bytes.
#include "cpu/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "cpu/threads.h"
#include "gllm/block.h"

namespace gllm::cpu {
namespace {

constexpr int kClassicBlock = 32;

// A scale that is too small to invert is zero in f16 as well.
float inverse_of(float scale) { return std::isfinite(1 / scale) ? 1 / scale : 0; }

// Each writer returns false if the block does not fit the format.
template <FormatId Id, Field F>
bool write_f16(uint8_t* block, float value) {
  const uint16_t bits = to_f16(value);
  write_field<Id, F>(block, 0, bits);
  return std::isfinite(from_f16(bits));
}

template <FormatId Id, class CodeOf>
void write_codes(const float* weights, uint8_t* block, CodeOf code_of) {
  int codes[kClassicBlock];
  std::transform(weights, weights + kClassicBlock, codes, code_of);
#pragma GCC unroll 32
  for (int i = 0; i < kClassicBlock; ++i) write_field<Id, Field::code>(block, i, static_cast<uint32_t>(codes[i]));
}

// The first of the weights that are furthest from zero.
float extreme_of(const float* weights) {
  return *std::max_element(weights, weights + kClassicBlock,
                           [](float a, float b) { return std::fabs(a) < std::fabs(b); });
}

// The extreme weight takes the lowest code, which is the one that has no opposite.
template <FormatId Id>
bool write_symmetric(const float* weights, uint8_t* block) {
  constexpr int zero = kEncoding<Id>.zero;
  const float extreme = extreme_of(weights);
  const float scale = extreme / -zero;
  const float inverse = inverse_of(scale);
  write_codes<Id>(weights, block, [=](float weight) {
    return std::min(2 * zero - 1, static_cast<int>(weight * inverse + (zero + 0.5f)));
  });
  return write_f16<Id, Field::scale>(block, scale);
}

template <FormatId Id>
bool write_with_minimum(const float* weights, uint8_t* block) {
  constexpr int top = value_range(kEncoding<Id>).high;
  const auto [low, high] = std::ranges::minmax(std::span(weights, kClassicBlock));
  const float scale = (high - low) / top;
  if (!write_f16<Id, Field::scale>(block, scale) || !write_f16<Id, Field::min>(block, low)) return false;
  write_codes<Id>(weights, block, [low = low, inverse = inverse_of(scale)](float weight) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is how ggml rounds
    return std::min(int{top}, static_cast<int>((weight - low) * inverse + 0.5f));
  });
  return true;
}

template <FormatId Id>
bool write_bytes(const float* weights, uint8_t* block) {
  const float scale = std::fabs(extreme_of(weights)) / 127;
  const float inverse = inverse_of(scale);
  int sum = 0;
  write_codes<Id>(weights, block, [&](float weight) {
    // Half away from zero, like std::round, which is a library call on baseline x86.
    const int code = static_cast<int>(weight * inverse + std::copysign(0.49999997f, weight));
    sum += code;
    return code;
  });
  if constexpr (kEncoding<Id>.has(Field::spare)) {
    if (!write_f16<Id, Field::spare>(block, static_cast<float>(sum) * scale)) return false;
  }
  return write_f16<Id, Field::scale>(block, scale);
}

template <FormatId Id>
bool write_block(const float* weights, uint8_t* block) {
  constexpr Encoding E = kEncoding<Id>;
  if constexpr (E.code == Code::real) {
    const uint32_t bits = to_real(E.real, weights[0]);
    write_field<Id, Field::code>(block, 0, bits);
    return std::isfinite(from_real(E.real, bits));
  } else if constexpr (E.code == Code::twos_complement) {
    return write_bytes<Id>(weights, block);
  } else if constexpr (E.has(Field::min)) {
    return write_with_minimum<Id>(weights, block);
  } else {
    return write_symmetric<Id>(weights, block);
  }
}

template <FormatId Id>
int64_t quantize_blocks(const void* weights, Real type, int64_t count, uint8_t* blocks, int threads) {
  constexpr Format format = kFormats[Id];
  int64_t first_bad = count;
#pragma omp parallel for num_threads(threads_for(count, threads)) schedule(static) reduction(min : first_bad)
  for (int64_t first = 0; first < count; first += format.block) {
    float values[format.block];
    uint8_t block[format.block_bytes] = {};
    bool is_finite = true;
    for (int i = 0; i < format.block; ++i) {
      values[i] = load_real(weights, type, first + i);
      is_finite &= std::isfinite(values[i]);
    }
    if (!is_finite || !write_block<Id>(values, block)) first_bad = std::min(first_bad, first);
    std::memcpy(blocks + row_bytes(Id, first), block, sizeof(block));
  }
  return first_bad == count ? -1 : first_bad;
}

constexpr bool has_quantizer(const Encoding& encoding) {
  if (encoding.code == Code::real) return encoding.real != Real::e4m3;
  return encoding.block == kClassicBlock && (encoding.code == Code::biased || encoding.code == Code::twos_complement);
}

using Quantizer = int64_t (*)(const void*, Real, int64_t, uint8_t*, int);
constexpr auto kQuantizers = for_all_formats([](auto id) -> Quantizer {
  if constexpr (kFormats[id()].ggml_type != kNotGgml && has_quantizer(kEncoding<id()>)) return &quantize_blocks<id()>;
  return nullptr;
});

}  // namespace

bool can_quantize(FormatId format) { return kQuantizers[format] != nullptr; }

int64_t quantize(const void* weights, Real type, int64_t count, FormatId format, uint8_t* blocks, int threads) {
  return kQuantizers[format](weights, type, count, blocks, threads);
}

}  // namespace gllm::cpu
