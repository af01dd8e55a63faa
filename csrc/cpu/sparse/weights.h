// SparsePanel is a cursor over a panel of a 2:4 weight, as matmul/weights.h has for dense ones. A k-step is 32 dense
// columns here too.
#pragma once

#include "cpu/matmul/weights.h"
#include "cpu/sparse/metadata.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kStepValueQuads = kStepValues / 4;

template <const Layout& L, int RowTiles>
class SparsePanel {
  static constexpr bool kIsFloating = L.encoding.code == Code::floating;

 public:
  static constexpr int kVectors = RowTiles * kTileVectors;
  // Floats need no whole packed tile, so a row may end halfway through its last one.
  static constexpr int kSteps = kIsFloating ? 1 : L.columns / kStepValues;

  explicit SparsePanel(const PanelStart& start) : next_(start) {}

  void next() {
    packed_tile_ = next_.data;
    metadata_ = next_.metadata;
    next_.data += kPackedTileBytes;
    next_.metadata += ptrdiff_t{kSteps} * kStepMetadataBytes;
    if constexpr (!kIsFloating) {
      GLLM_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        GLLM_UNROLL
        for (int group = 0; group < kGroups; ++group) scales_[group][vector] = dequantizer(0, vector).scale(group);
      }
    }
  }

  // Prefetches one quad's part of the later bytes.
  void prefetch(int step, int quad) const {
    constexpr int step_bytes = kPackedTileBytes / kSteps;
    constexpr int steps_ahead = 4096 / step_bytes + 1;
    prefetch_stream<step_bytes, RowTiles>(packed_tile_ + step * step_bytes, next_.row_tile_stride, quad);
    GLLM_UNROLL
    for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
      if (quad == 0) prefetch_line(metadata_of(step + steps_ahead, row_tile));
    }
  }

  // Returns the word that metadata.h describes.
  Words metadata(int step, int vector) const {
    return load<Words>(metadata_of(step, vector / kTileVectors) + vector % kTileVectors * sizeof(Words));
  }

  Floats compressed_value(int step, int index, int vector) const {
    if constexpr (kIsFloating) {
      return dequantizer(step, vector).element(0, index);
    } else if constexpr (L.encoding.is_fp8()) {
      return dequantizer(step, vector).element(0, index) * Dequantizer<L>::kElementUnit * scale(step, 0, vector);
    } else {
      return scale(step, 0, vector) *
             Dequantizer<L>::value(dequantizer(step, vector).template values<0>(0, index / 4), index % 4);
    }
  }

  // Returns two quads of 4-bit codes, in the low and the high nibbles.
  Words code_pair(int step, int pair, int vector) const {
    constexpr int first = L.plane(Field::code, 0).first_slot / 8;
    return dequantizer(step, vector).word(first + pair);
  }
  Floats scale(int step, int /*group*/, int vector) const { return scales_[step / (kSteps / kGroups)][vector]; }

  // This function and the next fill a dense weight's panels, zeros included.
  Floats weight(int step, int column, int vector) const {
    const int first = column / 4 * 2, place = column % 4;
    const auto is_here = [&](int index) {
      return (metadata(step, vector) >> metadata_shift(index) & 3) == static_cast<uint32_t>(place);
    };
    // The first value of a pair is never in the last column, and the second is never in the first.
    const Floats second = place == 0           ? Floats{}
                          : is_here(first + 1) ? compressed_value(step, first + 1, vector)
                                               : Floats{};
    return place == 3 ? second : is_here(first) ? compressed_value(step, first, vector) : second;
  }

  Words bytes(int step, int quad, int vector) const {
    constexpr int bias = operand_of(L.encoding).bias;
    const Words values = dequantizer(step, vector).template values<bias>(0, quad / 2);
    const Words places = metadata(step, vector) >> metadata_shift(quad / 2 * 4) & repeat_byte(3);
    auto result = as<Bytes>(splat(repeat_byte(bias)));
    GLLM_UNROLL
    for (int index = quad % 2 * 2; index < quad % 2 * 2 + 2; ++index) {
      const auto is_here = as<Bytes>(broadcast_byte(places, index, ~0u)) == as<Bytes>(splat(0x03020100u));
      result = is_here ? as<Bytes>(broadcast_byte(values, index, ~0u)) : result;
    }
    return as<Words>(result);
  }

 private:
  static constexpr int kStepCodeBytes = kTileRows * kStepValues * L.encoding[Field::code].bits / 8;
  static constexpr int kPackedTileBytes = kIsFloating ? kStepCodeBytes : L.packed_tile_bytes();
  static constexpr int kGroups = L.encoding.block / L.encoding.group();
  static_assert(kSteps % kGroups == 0 && !L.encoding.has(Field::min) && !L.encoding.has(Field::zero));
  static_assert(kIsFloating || L.plane(Field::code, 1).bits == 0);

  // Codes are a packed tile's last plane, and its only one with a value for each weight. So a dequantizer that starts
  // some k-steps into the tile finds that step's codes as its own first ones.
  Dequantizer<L> dequantizer(int step, int vector) const {
    return {packed_tile_ + vector / kTileVectors * next_.row_tile_stride + ptrdiff_t{step} * kStepCodeBytes,
            vector % kTileVectors * kLanes};
  }
  const uint8_t* metadata_of(int step, int row_tile) const {
    return metadata_ + row_tile * next_.metadata_stride + ptrdiff_t{step} * kStepMetadataBytes;
  }

  const uint8_t* packed_tile_ = nullptr;
  const uint8_t* metadata_ = nullptr;
  PanelStart next_;
  Floats scales_[kGroups][kVectors];
};

}  // namespace gllm::cpu::GLLM_ISA
