// What the GEMMs on CuTe's atoms share: d[m, n] = a[m, k] b[n, k]^T.
//
// Their inputs are plain rows, and each byte goes where one of CuTe's layouts says. Nothing in these files may know
// which lane, register or address an instruction expects it in, or they would calibrate nothing.
#pragma once

#include <cute/tensor.hpp>

using namespace cute;

// A row-major matrix, of whatever elements.
struct Rows {
  // The part that one step along K takes from a row.
  __device__ const uint8_t* part(int row, int step, int step_bytes) const {
    return data + row * pitch + step * step_bytes;
  }

  const uint8_t* data;
  int64_t pitch;
};

// A sparse A has only its kept elements, and `metadata` a nibble for each group of four.
struct Problem {
  Rows a, b, metadata, a_scales, b_scales;
  uint32_t* d;
  int m, n, k;
};

// A thread's registers for one operand. `Places` maps (thread, value) to row + kRows * k, and the registers hold the
// values in order. A value may be less than a byte: a bit of metadata, or the share of a scale that one k has.
template <class Registers, class Places, int kRows, int kDepth>
struct Fragment {
  static constexpr int kValues = size<1>(Places{}), kBytes = sizeof(Registers);

  __device__ Fragment(const Rows& matrix, int first_row, int step) {
    uint8_t bytes[kBytes];
    for (int i = 0; i < kBytes; ++i) {
      const int place = Places{}(static_cast<int>(threadIdx.x), i * kValues / kBytes);
      const uint8_t* part = matrix.part(first_row + place % kRows, step, kDepth * kBytes / kValues);
      bytes[i] = part[(place / kRows * kBytes + i * kValues % kBytes) / kValues];
    }
    memcpy(registers, bytes, kBytes);
  }

  Registers registers;
};

template <class Registers>
using Each = make_int_sequence<extent<Registers>::value>;

// A block computes the tile of one instruction.
template <class Op>
struct Atom {
  using Traits = MMA_Traits<Op>;
  static constexpr int kM = size<0>(typename Traits::Shape_MNK{}), kN = size<1>(typename Traits::Shape_MNK{}),
                       kK = size<2>(typename Traits::Shape_MNK{}), kThreads = size(typename Traits::ThrID{});

  template <class Registers, class Places>
  __device__ static auto like_a(const Rows& matrix, int step) {
    return Fragment<Registers, Places, kM, kK>(matrix, blockIdx.x * kM, step);
  }

  template <class Registers, class Places>
  __device__ static auto like_b(const Rows& matrix, int step) {
    return Fragment<Registers, Places, kN, kK>(matrix, blockIdx.y * kN, step);
  }

  __device__ static void store(const typename Op::CRegisters& sums, const Problem& p) {
    for (int i = 0; i < extent<typename Op::CRegisters>::value; ++i) {
      const int place = typename Traits::CLayout{}(static_cast<int>(threadIdx.x), i);
      memcpy(&p.d[(blockIdx.x * kM + place % kM) * p.n + blockIdx.y * kN + place / kM], &sums[i], sizeof *p.d);
    }
  }

  static int launch(void (*kernel)(Problem), const Problem& p, int threads = kThreads, int shared_bytes = 0) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    kernel<<<dim3(p.m / kM, p.n / kN), threads, shared_bytes>>>(p);
    return cudaGetLastError();
  }
};

// The block fills a tile of shared memory, shaped ((row, k), 1, step). `kSharing` values of k have the same byte.
template <int kSharing = 1, class Tile>
__device__ void fill_tile(Tile tile, const Rows& matrix, int first_row, int tile_index) {
  Tensor bytes = recast<uint8_t>(tile);
  const int rows = size<0, 0>(bytes), step_bytes = size<0, 1>(bytes) / kSharing, width = step_bytes * size<2>(bytes);
  for (int i = threadIdx.x; i < rows * width; i += blockDim.x) {
    const int row = i / width, column = i % width;
    const auto place = make_coord(make_coord(row, column % step_bytes * kSharing), 0, column / step_bytes);
    bytes(place) = matrix.part(first_row + row, tile_index, width)[column];
  }
}
