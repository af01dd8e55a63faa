# Compiles the CPU's kernels for each instruction set, and adds them to gllm_cpu.
include(CheckCXXSourceCompiles)

# The matmuls take longest to compile, so they are cut into shards by format. kShards in cpu/isa/isa.h must match.
set(GLLM_SHARDS 0 1 2 3 CACHE INTERNAL "")
foreach(shard ${GLLM_SHARDS})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/matmul_shard_${shard}.cpp CONTENT
    "#define GLLM_SHARD ${shard}\n#include \"cpu/matmul/instantiate.h\"\n")
endforeach()

# Compiles the kernels over csrc/cpu/isa/<header>.h. Further arguments are compiler flags.
function(gllm_add_kernels target header)
  add_library(${target} OBJECT
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/attention/instantiate.cpp
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/ops/instantiate.cpp
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/isa/instantiate.cpp
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/quantize/instantiate.cpp
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/recurrent/instantiate.cpp
    ${gllm_ext_SOURCE_DIR}/csrc/cpu/sparse/instantiate.cpp)
  foreach(shard ${GLLM_SHARDS})
    target_sources(${target} PRIVATE ${gllm_ext_BINARY_DIR}/generated/matmul_shard_${shard}.cpp)
  endforeach()
  target_link_libraries(${target} PRIVATE gllm_headers)
  target_compile_definitions(${target} PRIVATE GLLM_ISA=${header} GLLM_ISA_HEADER="cpu/isa/${header}.h")
  target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

# Compiles csrc/cpu/extensions/<source>.cpp over an ISA's header, into the namespace <name>.
function(gllm_add_extension_kernels target name source header)
  add_library(${target} OBJECT ${gllm_ext_SOURCE_DIR}/csrc/cpu/extensions/${source}.cpp)
  target_link_libraries(${target} PRIVATE gllm_headers)
  target_compile_definitions(${target} PRIVATE GLLM_ISA=${name} GLLM_ISA_HEADER="cpu/isa/${header}.h")
  target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

function(gllm_offer name)
  string(TOUPPER ${name} capitals)
  target_compile_definitions(gllm_cpu PRIVATE GLLM_HAS_${capitals})
  target_sources(gllm_cpu PRIVATE $<TARGET_OBJECTS:gllm_${name}>)
endfunction()

function(gllm_add_isa name)
  gllm_add_kernels(gllm_${name} ${name} ${ARGN})
  gllm_offer(${name})
endfunction()

# An extension is left out if the compiler lacks its flags, or the assembler its instruction.
function(gllm_add_extension name source header instruction)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\" : :); }" GLLM_COMPILES_${name})
  if(NOT GLLM_COMPILES_${name})
    message(WARNING "This compiler or its assembler is too old for ${name}, so those kernels are left out.")
    return()
  endif()
  gllm_add_extension_kernels(gllm_${name} ${name} ${source} ${header} ${ARGN})
  gllm_offer(${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT GLLM_ONLY_ISA OR GLLM_ONLY_ISA MATCHES "^(avx2|avx_vnni)$")
    set(flags -mavx2 -mfma -mf16c -mtune=znver2)
    gllm_add_isa(avx2 ${flags})
    if(NOT GLLM_ONLY_ISA STREQUAL avx2)
      gllm_add_extension(avx_vnni avx_vnni avx2 "%{vex%} vpdpbusd %%ymm0, %%ymm1, %%ymm2" ${flags} -mavxvnni)
    endif()
  endif()
  if(NOT GLLM_ONLY_ISA OR GLLM_ONLY_ISA MATCHES "^(avx512|amx)$")
    set(flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
    gllm_add_isa(avx512 ${flags})
    gllm_add_extension(avx512_vbmi avx512_vbmi avx512 "vpermb %%zmm0, %%zmm1, %%zmm2" ${flags} -mavx512vbmi)
    gllm_add_extension(avx512_bf16 bf16_dot avx512 "vdpbf16ps %%zmm0, %%zmm1, %%zmm2" ${flags} -mavx512bf16)
    if(NOT GLLM_ONLY_ISA STREQUAL avx512)
      gllm_add_extension(amx amx avx512 "tilerelease" ${flags} -mamx-tile -mamx-int8 -mamx-bf16)
    endif()
  endif()
elseif(APPLE)
  gllm_add_isa(neon -mcpu=apple-m1)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass hoists a whole step's loads, which then spill.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(flags -fno-schedule-insns)
  endif()
  set(arch -march=armv8.2-a+dotprod)
  gllm_add_isa(neon ${arch} ${flags})
  if(NOT GLLM_ONLY_ISA STREQUAL neon)
    gllm_add_extension(i8mm i8mm neon "smmla v0.4s, v1.16b, v2.16b" ${arch}+i8mm ${flags})
    gllm_add_extension(neon_bf16 bf16_dot neon "bfdot v0.4s, v1.8h, v2.8h" ${arch}+bf16 ${flags})
  endif()
endif()
