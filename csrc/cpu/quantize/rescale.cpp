#include "cpu/quantize/rescale.h"

#include <cmath>

#include "gllm/convert.h"

namespace gllm::cpu {
namespace {

// It goes bit by bit, since IQ1_M scatters its scale over the block.
class HalfField {
 public:
  HalfField(const Format& format, Field field) : bits_(format.encoding()[field].bits) {
    for (int bit = 0; bit < bits_; ++bit) positions_[bit] = format.position(field, 0, bit);
  }

  float read(const uint8_t* block) const {
    uint32_t value = 0;
    for (int bit = 0; bit < bits_; ++bit) value |= (block[positions_[bit] / 8] >> positions_[bit] % 8 & 1u) << bit;
    return from_f16(value);
  }

  void write(uint8_t* block, uint32_t value) const {
    for (int bit = 0; bit < bits_; ++bit) {
      const int at = positions_[bit];
      block[at / 8] = static_cast<uint8_t>((block[at / 8] & ~(1u << at % 8)) | (value >> bit & 1u) << at % 8);
    }
  }

 private:
  int bits_;  // It is 0 if the format lacks the field.
  int positions_[16] = {};
};

}  // namespace

void rescale_blocks(uint8_t* blocks, FormatId format, int64_t count, float factor) {
  const HalfField scales(kFormats[format], Field::scale), mins(kFormats[format], Field::min);
  for (int64_t index = 0; index < count; ++index) {
    uint8_t* block = blocks + index * kFormats[format].block_bytes;
    const uint32_t scale = to_f16(factor * scales.read(block)), min = to_f16(factor * mins.read(block));
    if (!std::isfinite(from_f16(scale)) || !std::isfinite(from_f16(min))) continue;
    scales.write(block, scale);
    mins.write(block, min);
  }
}

}  // namespace gllm::cpu
