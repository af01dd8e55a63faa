// Checks tuned kernels against the reference without Python, so that it can run under an emulator.
// Prints a line for each ISA that it ran, and each mismatch.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/matmul/linear.h"
#include "cpu/matmul/repack.h"
#include "cpu/reference/reference.h"
#include "cpu/sparse/kernels.h"
#include "cpu/sparse/metadata.h"
#include "each_isa.h"
#include "gllm/convert.h"

namespace {

using namespace gllm;

constexpr int kThreads = 2;
std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat

struct Weight {
  std::vector<uint8_t> packed;
  std::vector<float> floats;
  PackedMatrix matrix;
  std::vector<uint8_t> metadata = {};  // Only a 2:4 weight has it.
};

// The bytes are random, but only blocks of similar magnitude are kept, so that an error in any one shows in a sum.
Weight random_weight(FormatId id, int64_t rows, int64_t columns) {
  const Format& format = kFormats[id];
  Weight weight{std::vector<uint8_t>(cpu::packed_bytes(id, rows, columns)), std::vector<float>(rows * columns), {}};
  std::vector<uint8_t> blocks(rows * row_bytes(id, columns));
  for (int64_t first = 0; first < rows * columns; first += format.block) {
    uint8_t* block = blocks.data() + row_bytes(id, first);
    float* floats = weight.floats.data() + first;
    const auto is_within = [&](float limit) {
      return std::all_of(floats, floats + format.block, [=](float value) { return std::fabs(value) < limit; });
    };
    do {
      std::generate_n(block, format.block_bytes, std::ref(generator));
      // Few blocks of E5M2 would be finite otherwise.
      if (format.meaning.code == Code::e5m2) std::for_each_n(block, format.block, [](uint8_t& code) { code &= 0xfb; });
      cpu::reference::dequantize(id, block, format.block, floats);
    } while (!is_within(4.0f) || is_within(0.02f));
  }
  cpu::pack(blocks.data(), id, rows, columns, weight.packed.data(), kThreads);
  weight.matrix = {weight.packed.data(), id, rows, columns};
  return weight;
}

Weight random_sparse_weight(FormatId id, int64_t rows, int64_t columns) {
  constexpr uint8_t kPatterns[] = {0x4, 0x8, 0xc, 0x9, 0xd, 0xe};
  Weight weight = random_weight(id, rows, columns / 2);
  std::vector<uint8_t> nibbles(rows * columns / 8);
  std::vector<float> floats(rows * columns);
  for (int64_t group = 0; group < rows * columns / 4; ++group) {
    const uint8_t nibble = kPatterns[generator() % 6];
    nibbles[group / 2] |= nibble << group % 2 * 4;
    floats[4 * group + nibble % 4] = weight.floats[2 * group];
    floats[4 * group + nibble / 4] = weight.floats[2 * group + 1];
  }
  weight.floats = floats;
  weight.matrix.columns = columns;
  weight.metadata.resize(cpu::metadata_bytes(rows, columns));
  cpu::pack_metadata(nibbles.data(), rows, columns, weight.metadata.data(), kThreads);
  return weight;
}

std::vector<uint8_t> random_floats(int64_t count, DType type) {
  std::vector<uint8_t> array(count * size_of(type));
  std::normal_distribution<float> normal;
  for (int64_t i = 0; i < count; ++i) store_float(array.data(), type, i, normal(generator));
  return array;
}

// Each output is held to a tolerance relative to the root of the sum of its squared products.
bool matches(const cpu::Isa& isa, const Weight& weight, int64_t tokens, Precision precision, DType type,
             Activation activation) {
  const auto [data, format, rows, columns] = weight.matrix;
  std::vector<uint8_t> x = random_floats(tokens * columns, type);
  const std::vector<uint8_t> bias = random_floats(rows, type);
  // A row of a 2:4 weight need read only two activations of a group.
  for (int column = weight.metadata.empty() ? 3 : 0; column < 4 && tokens > 2; ++column) {
    store_float(x.data(), type, columns + column, NAN);
  }
  std::vector<uint8_t> actual(tokens * rows * size_of(type));
  std::vector<uint8_t> expected(actual.size());
  Linear call{x.data(), weight.matrix, bias.data(), actual.data(), tokens, type, type, activation, precision};
  const uint8_t* metadata = weight.metadata.empty() ? nullptr : weight.metadata.data();
  const auto multiply = [&](const Linear& what) {
    metadata != nullptr ? cpu::sparse_linear(isa, what, metadata, kThreads) : cpu::linear(isa, what, kThreads);
  };
  multiply(call);

  // One token takes other kernels than many, but must get the same bits.
  std::vector<uint8_t> alone(rows * size_of(type));
  Linear last = call;
  last.x = &x[(tokens - 1) * columns * size_of(type)];
  last.y = alone.data();
  last.tokens = 1;
  multiply(last);
  if (!std::equal(alone.rbegin(), alone.rend(), actual.rbegin())) {
    std::printf("%s %s, %d tokens, precision %d: the last token differs alone\n", isa.name, kFormats[format].name,
                static_cast<int>(tokens), static_cast<int>(precision));
    return false;
  }
  call.y = expected.data();
  cpu::reference::linear(call, kThreads, metadata);

  const float tolerance = type == DType::f32 ? 1e-4f : type == DType::f16 ? 1e-2f : 2e-2f;
  for (int64_t i = 0; i < tokens * rows; ++i) {
    float squares = 0;
    for (int64_t k = 0; k < columns; ++k) {
      const float product = weight.floats[i % rows * columns + k] * load_float(x.data(), type, i / rows * columns + k);
      squares += product * product;
    }
    const float ours = load_float(actual.data(), type, i);
    const float wanted = load_float(expected.data(), type, i);
    if (std::isnan(wanted) ? std::isnan(ours) : std::fabs(ours - wanted) <= tolerance * std::sqrt(squares)) continue;
    std::printf("%s %s%s, %d tokens, precision %d: output %d is %g, not %g\n", isa.name, kFormats[format].name,
                metadata != nullptr ? " 2:4" : "", static_cast<int>(tokens), static_cast<int>(precision),
                static_cast<int>(i), ours, wanted);
    return false;
  }
  return true;
}

bool transposed_matches(const cpu::Isa& isa, const Weight& weight, int64_t tokens) {
  const auto [data, format, rows, columns] = weight.matrix;
  const std::vector<uint8_t> x = random_floats(tokens * rows, DType::f32);
  std::vector<float> y(tokens * columns);
  cpu::transposed_linear(isa,
                         {x.data(),
                          {data, format, columns, rows},
                          nullptr,
                          y.data(),
                          tokens,
                          DType::f32,
                          DType::f32,
                          Activation::none,
                          Precision::exact},
                         kThreads);
  for (int64_t i = 0; i < tokens * columns; ++i) {
    double sum = 0, squares = 0;
    for (int64_t k = 0; k < rows; ++k) {
      const double product =
          weight.floats[k * columns + i % columns] * load_float(x.data(), DType::f32, i / columns * rows + k);
      sum += product;
      squares += product * product;
    }
    if (std::fabs(y[i] - sum) <= 1e-4 * std::sqrt(squares)) continue;
    std::printf("%s %s, transposed: output %d is %g, not %g\n", isa.name, kFormats[format].name, static_cast<int>(i),
                y[i], sum);
    return false;
  }
  return true;
}

int count_mismatches(const cpu::Isa& isa) {
  int cases = 0;
  int mismatches = 0;
  // These weights have several kc blocks, and these counts of tokens end in each size of AMX's tiles.
  for (const FormatId id : {cpu::id_of("q3_k"), cpu::id_of("q6_k"), cpu::id_of("bf16")}) {
    const Weight weight = random_weight(id, 19, round_up(5003, kFormats[id].block));
    const bool is_bf16 = id == cpu::id_of("bf16");
    for (const int tokens : {2, 7, 18, 35, 37, 45}) {
      mismatches += !matches(isa, weight, tokens, is_bf16 ? Precision::exact : Precision::int8,
                             is_bf16 ? DType::bf16 : DType::f32, Activation::none);
      ++cases;
    }
  }
  for (FormatId id = 0; id < kFormatCount; ++id) {
    // The weight has three row tiles, of which the last is ragged, and more than one chunk of columns.
    const Weight weight = random_weight(id, 35, round_up(290, kFormats[id].block));
    for (const Precision precision : {Precision::exact, Precision::int8}) {
      // An extension has no kernels of its own for the other formats at `exact`.
      if (isa.extended != nullptr && precision == Precision::exact && id != cpu::id_of("bf16")) continue;
      for (const int tokens : {1, 2, 3, 5, 9, 13, 14, 15, 16, 17}) {
        const auto activation = static_cast<Activation>(cases++ % 7 % 5);
        mismatches += !matches(isa, weight, tokens, precision, DType::f32, activation);
      }
      for (const DType type : {DType::f16, DType::bf16}) {
        mismatches += !matches(isa, weight, 3, precision, type, Activation::none);
        ++cases;
      }
    }
    const auto other = static_cast<Precision>(static_cast<int>(Precision::int4) + id % 6);
    mismatches += !matches(isa, weight, 2 + id % 2 * 13, other, DType::f32, Activation::none);
    mismatches += !transposed_matches(isa, weight, 1 + id % 7);
    cases += 2;
  }
  for (FormatId id = 0; id < kFormatCount; ++id) {
    if (!cpu::supports_2of4(id)) continue;
    const Weight weight = random_sparse_weight(id, 35, 2 * round_up(140, kFormats[id].block));
    for (const Precision precision : {Precision::exact, Precision::int8}) {
      for (const int tokens : {1, 2, 3, 8, 25}) {
        mismatches += !matches(isa, weight, tokens, precision, DType::f32, Activation::none);
        ++cases;
      }
    }
  }
  std::printf("%s: %d cases, %d mismatches\n", isa.name, cases, mismatches);
  return mismatches;
}

}  // namespace

int main() { return check_each_isa(count_mismatches); }
