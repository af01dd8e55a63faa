// A WeightFragment is a warp's weight k-block in registers. It is loaded from smem all at once, which frees its stage,
// and is then dequantized one activation k-block at a time, into the A operands of four MMAs. A sparse MMA takes the
// compressed values of a 2:4 weight just as a dense one would, so it needs only the metadata besides.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/gemm/low_precision_operands.cuh"
#include "cuda/gemm/weight_only_operands.cuh"

namespace gllm::cuda {

// This holds a lane's words of 2:4 metadata, which common/sparse_layout.h describes.
template <GemmTraits Traits>
class MetadataFragment {
 public:
  __device__ MetadataFragment(ptx::SmemAddress w_block, uint32_t lane) : t_(lane % 4) {
    static_for<Traits.metadata_bytes() / kVectorsBytes>([&]<int I>() {
      ptx::load<kVectorBytes, I * kVectorsBytes>(w_block + lane * kVectorBytes, sub_blocks_ + 4 * I);
    });
  }

  // Returns the metadata operand of mma.sync or wgmma.
  template <int Step>
  __device__ uint32_t of_step() const {
    if constexpr (Traits.is_low_precision()) {
      return interleaved(sub_blocks_[Step], ptx::exchange<1>(sub_blocks_[Step]), t_ % 2 == 0 ? 0x5140 : 0x3726);
    } else {
      // The result is always a copy, since a wgmma may still be reading it when the next weight k-block is loaded.
      return ptx::value_in_quad(sub_blocks_[Step / 2], Step % 2 * 2 + t_ % 2);
    }
  }

  // Returns the metadata for tcgen05: column t of rows g and g + 8, of the four TMEM columns that two sub-blocks take.
  template <int FirstSubBlock>
  __device__ uint2 of_columns() const {
    const auto vec = [&](int which) {
      const uint32_t first = ptx::value_in_quad(sub_blocks_[FirstSubBlock], t_ % 2 * 2 + which);
      const uint32_t second = ptx::value_in_quad(sub_blocks_[FirstSubBlock + 1], t_ % 2 * 2 + which);
      return t_ < 2 ? first : second;
    };
    const uint2 vecs = {vec(0), vec(1)};
    return Traits.is_low_precision() ? uint2{interleaved(vecs.x, vecs.y, 0x5140), interleaved(vecs.x, vecs.y, 0x7362)}
                                     : vecs;
  }

 private:
  static constexpr int kVectorsBytes = kLanes * kVectorBytes;

  // Interleaves one row's nibbles of two vecs, as Order::fours has them. The selector does that for whole bytes.
  __device__ static uint32_t interleaved(uint32_t a, uint32_t b, uint32_t selector) {
    const uint32_t bytes = __byte_perm(a, b, selector), differing = (bytes ^ bytes >> 4) & 0x00f000f0;
    return bytes ^ differing ^ differing << 4;
  }

  uint32_t t_;
  uint32_t sub_blocks_[Traits.w_block_columns() / kSubBlockK];
};

template <GemmTraits Traits, bool DefersMantissas>
struct WeightFragment {
  static constexpr FormatId kId = Traits.format;
  using Packed = std::conditional_t<Traits.type() == DType::bf16 && kHasIntegerCodes<kId> && !kHasTinyScales<kId>,
                                    WeightOnlyIntegers<kId, DefersMantissas>,
                                    WeightOnlyPacked<kId, Traits.type(), DefersMantissas>>;
  using WeightOnly = std::conditional_t<is_dense(kId), WeightOnlyDense<kId, Traits.type()>, Packed>;
  using LowPrecision = std::conditional_t<is_dense(Traits.format), LowPrecisionDense, LowPrecisionPacked<Traits>>;

  std::conditional_t<Traits.is_low_precision(), LowPrecision, WeightOnly> values;
  MetadataFragment<Traits> metadata;

  __device__ WeightFragment(ptx::SmemAddress values_at, ptx::SmemAddress metadata_at, uint32_t lane)
      : values(values_at, lane), metadata(metadata_at, lane) {}

  template <int XBlock>
  __device__ Operands dequantize() const {
    Operands operands = values.template dequantize<XBlock>();
    static_for<Traits.is_sparse ? kXBlockSteps : 0>(
        [&]<int I>() { operands.metadata[I] = metadata.template of_step<XBlock * kXBlockSteps + I>(); });
    return operands;
  }
};

}  // namespace gllm::cuda
