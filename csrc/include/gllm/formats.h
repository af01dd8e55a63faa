// Describes every block format in format.h's terms. Type ids and bit positions are ggml's, except in the last few.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "gllm/format.h"

namespace gllm {
namespace table {

using enum Field;

constexpr int byte(int offset, int bit = 0) { return 8 * offset + bit; }

// An f32 holds the scale of any checkpoint exactly.
constexpr Format with_zero(const char* name, int bits, int block) {
  const int codes = bits * block / 8;
  return {name,
          kNotGgml,
          block,
          codes + 5,
          {.dtype = DType::f32},
          {{code, bits, 0, {{block, bits}}}, {scale, 32, byte(codes)}, {zero, 8, byte(codes + 4)}}};
}

constexpr Format scaled_fp8(const char* name, Code kind) {
  return {name,
          kNotGgml,
          128,
          132,
          {.code = kind, .dtype = DType::f32},
          {{code, 8, 0, {{128, 8}}}, {scale, 32, byte(128)}}};
}

// clang-format off
inline constexpr Format kFormats[] = {
    // These are plain floating-point elements.
    {"f32",      0,  1, 4, {.code = Code::floating, .dtype = DType::f32},  {{code, 32, 0}}},
    {"f16",      1,  1, 2, {.code = Code::floating, .dtype = DType::f16},  {{code, 16, 0}}},
    {"bf16",     30, 1, 2, {.code = Code::floating, .dtype = DType::bf16}, {{code, 16, 0}}},
    {"fp8_e4m3", 43, 1, 1, {.code = Code::floating, .dtype = DType::e4m3}, {{code, 8, 0}}},

    // The classic formats have a scale, and perhaps a minimum, for 32 weights.
    {"q4_0", 2, 32, 18, {.zero = 8},
     {{scale, 16, byte(0)},
      {code,  4,  byte(2), {{16, 8}, {2, 4}}}}},
    {"q4_1", 3, 32, 20, {},
     {{scale, 16, byte(0)},
      {min,   16, byte(2)},
      {code,  4,  byte(4), {{16, 8}, {2, 4}}}}},
    {"q5_0", 6, 32, 22, {.zero = 16},
     {{scale, 16, byte(0)},
      {code,  4,  byte(6), {{16, 8}, {2, 4}}},
      {code,  1,  byte(2), {{32, 1}}}}},
    {"q5_1", 7, 32, 24, {},
     {{scale, 16, byte(0)},
      {min,   16, byte(2)},
      {code,  4,  byte(8), {{16, 8}, {2, 4}}},
      {code,  1,  byte(4), {{32, 1}}}}},
    {"q8_0", 8, 32, 34, {.code = Code::twos_complement},
     {{scale, 16, byte(0)},
      {code,  8,  byte(2), {{32, 8}}}}},
    {"q8_1", 9, 32, 36, {.code = Code::twos_complement},
     {{scale, 16, byte(0)},
      {spare, 16, byte(2)},  // the sum of the weights
      {code,  8,  byte(4), {{32, 8}}}}},

    // K-quants have 256 weights, with small integer scales for groups of 16 or 32.
    {"q2_k", 10, 256, 84, {},
     {{sub_scale, 4,  byte(0),    {{16, 8}}},
      {sub_min,   4,  byte(0, 4), {{16, 8}}},
      {code,      2,  byte(16),   {{32, 8}, {4, 2}, {2, 256}}},
      {scale,     16, byte(80)},
      {min,       16, byte(82)}}},
    {"q3_k", 11, 256, 110, {.zero = 4, .sub_zero = 32},
     {{code,      2,  byte(32),  {{32, 8}, {4, 2}, {2, 256}}},
      {code,      1,  byte(0),   {{32, 8}, {8, 1}}},
      {sub_scale, 4,  byte(96),  {{8, 8}, {2, 4}}},
      {sub_scale, 2,  byte(104), {{4, 8}, {4, 2}}},
      {scale,     16, byte(108)}}},
    {"q4_k", 12, 256, 144, {},
     {{scale,     16, byte(0)},
      {min,       16, byte(2)},
      {sub_scale, 6,  byte(4),     {{4, 8}}},
      {sub_scale, 4,  byte(12),    {{4, 8}}, 4},
      {sub_scale, 2,  byte(4, 6),  {{4, 8}}, 4},
      {sub_min,   6,  byte(8),     {{4, 8}}},
      {sub_min,   4,  byte(12, 4), {{4, 8}}, 4},
      {sub_min,   2,  byte(8, 6),  {{4, 8}}, 4},
      {code,      4,  byte(16),    {{32, 8}, {2, 4}, {4, 256}}}}},
    {"q5_k", 13, 256, 176, {},
     {{scale,     16, byte(0)},
      {min,       16, byte(2)},
      {sub_scale, 6,  byte(4),     {{4, 8}}},
      {sub_scale, 4,  byte(12),    {{4, 8}}, 4},
      {sub_scale, 2,  byte(4, 6),  {{4, 8}}, 4},
      {sub_min,   6,  byte(8),     {{4, 8}}},
      {sub_min,   4,  byte(12, 4), {{4, 8}}, 4},
      {sub_min,   2,  byte(8, 6),  {{4, 8}}, 4},
      {code,      4,  byte(48),    {{32, 8}, {2, 4}, {4, 256}}},
      {code,      1,  byte(16),    {{32, 8}, {8, 1}}}}},
    {"q6_k", 14, 256, 210, {.zero = 32, .sub_scale = SubScale::twos_complement},
     {{code,      4,  byte(0),   {{64, 8}, {2, 4}, {2, 512}}},
      {code,      2,  byte(128), {{32, 8}, {4, 2}, {2, 256}}},
      {sub_scale, 8,  byte(192), {{16, 8}}},
      {scale,     16, byte(208)}}},
    {"q8_k", 15, 256, 292, {.code = Code::twos_complement, .dtype = DType::f32},
     {{scale, 32, byte(0)},
      {code,  8,  byte(4),   {{256, 8}}},
      {spare, 8,  byte(260), {{32, 8}}}}},  // sums of groups of 16

    // In I-quants, a code indexes a grid of 4 or 8 weights, or a LUT of 16.
    {"iq1_s", 19, 256, 50,
     {.code = Code::shifted_grid, .codebook = Codebook::iq1, .sub_scale = SubScale::odd, .exponent = -3},
     {{scale,     16, byte(0)},
      {code,      8,  byte(2),     {{32, 8}}},
      {code,      3,  byte(34),    {{4, 3}, {8, 16}}},
      {sub_scale, 3,  byte(35, 4), {{8, 16}}},
      {sign,      1,  byte(35, 7), {{8, 16}}}}},
    {"iq1_m", 29, 256, 56,
     {.code = Code::shifted_grid, .codebook = Codebook::iq1, .sub_scale = SubScale::odd, .exponent = -3},
     {{code,      8, byte(0),     {{32, 8}}},
      {code,      3, byte(32),    {{32, 4}}},
      {sign,      1, byte(32, 3), {{32, 4}}},
      {sub_scale, 3, byte(48),    {{4, 3}, {4, 16}}},
      {scale,     4, byte(49, 4)},
      {scale,     4, byte(51, 4)},
      {scale,     4, byte(53, 4)},
      {scale,     4, byte(55, 4)}}},
    {"iq2_xxs", 16, 256, 66,
     {.code = Code::signed_grid, .codebook = Codebook::iq2_xxs, .sub_scale = SubScale::odd, .exponent = -3},
     {{scale,     16, byte(0)},
      {code,      8,  byte(2),    {{4, 8}, {8, 64}}},
      {sign,      1,  byte(6),    {{8, 1}, {4, 7}, {8, 64}}},
      {sub_scale, 4,  byte(9, 4), {{8, 64}}}},
     /*parity_signs=*/true},
    {"iq2_xs", 17, 256, 74,
     {.code = Code::signed_grid, .codebook = Codebook::iq2_xs, .sub_scale = SubScale::odd, .exponent = -3},
     {{scale,     16, byte(0)},
      {code,      9,  byte(2),    {{32, 16}}},
      {sign,      1,  byte(3, 1), {{8, 1}, {32, 16}}},
      {sub_scale, 4,  byte(66),   {{16, 4}}}},
     /*parity_signs=*/true},
    {"iq2_s", 22, 256, 82,
     {.code = Code::signed_grid, .codebook = Codebook::iq2_s, .sub_scale = SubScale::odd, .exponent = -3},
     {{scale,     16, byte(0)},
      {code,      8,  byte(2),  {{32, 8}}},
      {code,      2,  byte(66), {{32, 2}}},
      {sign,      1,  byte(34), {{256, 1}}},
      {sub_scale, 4,  byte(74), {{16, 4}}}}},
    {"iq3_xxs", 18, 256, 98,
     {.code = Code::signed_grid, .codebook = Codebook::iq3_xxs, .sub_scale = SubScale::odd, .exponent = -2},
     {{scale,     16, byte(0)},
      {code,      8,  byte(2),     {{64, 8}}},
      {sign,      1,  byte(66),    {{8, 1}, {4, 7}, {8, 32}}},
      {sub_scale, 4,  byte(69, 4), {{8, 32}}}},
     /*parity_signs=*/true},
    {"iq3_s", 21, 256, 110,
     {.code = Code::signed_grid, .codebook = Codebook::iq3_s, .sub_scale = SubScale::odd},
     {{scale,     16, byte(0)},
      {code,      8,  byte(2),   {{64, 8}}},
      {code,      1,  byte(66),  {{64, 1}}},
      {sign,      1,  byte(74),  {{256, 1}}},
      {sub_scale, 4,  byte(106), {{8, 4}}}}},
    {"iq4_nl", 20, 32, 18, {.code = Code::table, .codebook = Codebook::iq4},
     {{scale, 16, byte(0)},
      {code,  4,  byte(2), {{16, 8}, {2, 4}}}}},
    {"iq4_xs", 23, 256, 136, {.code = Code::table, .codebook = Codebook::iq4, .sub_zero = 32},
     {{scale,     16, byte(0)},
      {sub_scale, 4,  byte(4), {{8, 4}}},
      {sub_scale, 2,  byte(2), {{8, 2}}},
      {code,      4,  byte(8), {{16, 8}, {2, 4}, {8, 128}}}}},

    // These formats hold ternary, binary and 2-bit weights.
    {"tq1_0", 34, 256, 54, {.code = Code::trits, .zero = 1},
     {{code,  8,  byte(0), {{52, 8}}},
      {scale, 16, byte(52)}}},
    {"tq2_0", 35, 256, 66, {.zero = 1},
     {{code,  2,  byte(0), {{32, 8}, {4, 2}, {2, 256}}},
      {scale, 16, byte(64)}}},
    {"q1_0", 41, 128, 18, {.code = Code::table, .codebook = Codebook::plus_minus},
     {{scale, 16, byte(0)},
      {code,  1,  byte(2), {{128, 1}}}}},
    {"q2_0", 42, 64, 18, {.zero = 1},
     {{scale, 16, byte(0)},
      {code,  2,  byte(2), {{64, 2}}}}},

    // The FP4 codebook doubles E2M1's values to make them integers, and the exponent halves them again.
    {"mxfp4", 39, 32, 17, {.code = Code::table, .codebook = Codebook::fp4, .dtype = DType::e8m0, .exponent = -1},
     {{scale, 8, byte(0)},
      {code,  4, byte(1), {{16, 8}, {2, 4}}}}},
    {"nvfp4", 40, 64, 36,
     {.code = Code::table, .codebook = Codebook::fp4, .dtype = DType::none, .sub_scale = SubScale::unsigned_e4m3,
      .exponent = -1},
     {{sub_scale, 8, byte(0), {{4, 8}}},
      {code,      4, byte(4), {{8, 8}, {2, 4}, {4, 64}}}}},

    // These formats are our own and are never saved. They hold checkpoints that store scales apart from codes.
    with_zero("_int2x128", 2, 128),
    with_zero("_int3x128", 3, 128),
    with_zero("_int4x128", 4, 128),
    with_zero("_int8x128", 8, 128),
    with_zero("_int4x32", 4, 32),
    with_zero("_int8x32", 8, 32),
    scaled_fp8("_e4m3x128", Code::e4m3),
    scaled_fp8("_e5m2x128", Code::e5m2),
    // This format's f32 is the matrix's global scale, and so is the same in all blocks.
    {"_fp4x128", kNotGgml, 128, 76,
     {.code = Code::table, .codebook = Codebook::fp4, .dtype = DType::f32, .sub_scale = SubScale::unsigned_e4m3,
      .exponent = -1},
     {{code,      4,  byte(0),  {{128, 4}}},
      {scale,     32, byte(64)},
      {sub_scale, 8,  byte(68), {{8, 8}}}}},
    {"_mxfp8x32", kNotGgml, 32, 33, {.code = Code::e4m3, .dtype = DType::e8m0},
     {{code,  8, byte(0), {{32, 8}}},
      {scale, 8, byte(32)}}},
    // This format holds the affine weights that q4_1 and q5_1 cannot: wider codes, and numbers that f16 would round.
    {"_affine8x32", kNotGgml, 32, 40, {.dtype = DType::f32},
     {{code,  8,  byte(0), {{32, 8}}},
      {scale, 32, byte(32)},
      {min,   32, byte(36)}}},
};
// clang-format on

}  // namespace table

using table::kFormats;
inline constexpr int kFormatCount = sizeof(kFormats) / sizeof(Format);

// A FormatId is a position in kFormats, and means nothing outside one build.
using FormatId = int;

template <FormatId Id>
inline constexpr Encoding kEncoding = kFormats[Id].encoding();

// Builds a run-time table from a template: entry Id is make(std::integral_constant<FormatId, Id>()).
template <class Make>
consteval auto for_all_formats(Make make) {
  return [&]<FormatId... Id>(std::integer_sequence<FormatId, Id...>) {
    return std::array{make(std::integral_constant<FormatId, Id>())...};
  }(std::make_integer_sequence<FormatId, kFormatCount>());
}

}  // namespace gllm
