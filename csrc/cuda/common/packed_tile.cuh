// This holds a lane's fragments of one packed tile in registers. layout.h describes them.
#pragma once

#include <cstdint>
#include <utility>

#include "cuda/common/layout.h"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/loads.cuh"

namespace gllm::cuda {

// Calls body.operator()<I>() for each I below Count, for loops whose index picks an instruction's constants.
template <int Count, class Body>
__host__ __device__ inline void static_for(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>());
}

template <FormatId Id>
class PackedTile {
 public:
  static constexpr int kBytes = kLayout<Id>.packed_tile_bytes();

  // The address is a pointer to global memory, or a ptx::SmemAddress.
  template <class Address>
  __device__ PackedTile(Address tile, uint32_t lane) {
    load_fragment<kLayout<Id>.lane, kLayout<Id>.lane.bytes>(tile, lane, lane_);
    load_fragment<kLayout<Id>.quad, kQuadBytesUsed>(tile, lane / 4, quad_);
  }

  template <int Position>
  __device__ uint32_t lane_word() const {
    return lane_[Position / 32];
  }

  template <int Position>
  __device__ uint32_t quad_word() const {
    return quad_[Position / 32];
  }

  template <int Position, int Bits>
  __device__ uint32_t lane_bits() const {
    return extract<Position, Bits>(lane_);
  }

  template <int Position, int Bits>
  __device__ uint32_t quad_bits() const {
    return extract<Position, Bits>(quad_);
  }

 private:
  static constexpr int kQuadBytesUsed = ceil_div(kLayout<Id>.quad_position(Field::spare, 0, 0), 8);

  template <FragmentLayout S, int End, int First = 0, class Address>
  __device__ static void load_fragment(Address tile, uint32_t owner, uint32_t* words) {
    if constexpr (First < End) {
      constexpr int kChunkBytes = S.chunk_of(First).bytes;
      constexpr int kAddress = S.address(0, First);
      ptx::load<kChunkBytes, kAddress>(tile + owner * kChunkBytes, words + First / 4);
      load_fragment<S, End, First + kChunkBytes>(tile, owner, words);
    }
  }

  template <int Position, int Bits>
  __device__ static uint32_t extract(const uint32_t* words) {
    constexpr uint32_t kMask = (uint64_t{1} << Bits) - 1;
    if constexpr (Position % 32 == 0 || Position % 32 + Bits == 32) {
      return words[Position / 32] >> Position % 32 & kMask;
    } else if constexpr (Position % 32 + Bits < 32) {
      return ptx::bit_field<Position % 32, Bits>(words[Position / 32]);
    } else {
      return __funnelshift_r(words[Position / 32], words[Position / 32 + 1], Position % 32) & kMask;
    }
  }

  uint32_t lane_[kLayout<Id>.lane.bytes / 4 + 1];
  uint32_t quad_[kLayout<Id>.quad.bytes / 4 + 1];
};

}  // namespace gllm::cuda
