# Builds check_kernels for ISAs that the processor at hand may lack: cross-compiled, or over simulated intrinsics.
cmake_minimum_required(VERSION 3.24)
project(gllm_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(GLLM_MODULE OFF)
add_subdirectory(../.. gllm EXCLUDE_FROM_ALL)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Optimizing the simulated kernels would take minutes, and save seconds.
gllm_add_kernels(simulated_avx512 avx512 -O0 -Wno-psabi)
target_include_directories(simulated_avx512 BEFORE PRIVATE simulated)

foreach(check check_attention check_kernels check_recurrent check_rows)
  add_executable(${check} ${check}.cpp)
  target_link_libraries(${check} PRIVATE gllm_cpu)
  add_executable(${check}_simulated ${check}.cpp)
  target_compile_definitions(${check}_simulated PRIVATE GLLM_SIMULATED_AVX512)
  target_link_libraries(${check}_simulated PRIVATE simulated_avx512 gllm_portable)
endforeach()

# Extensions change only the matmuls.
foreach(extension "vbmi;avx512_vbmi" "bf16;bf16_dot" "amx;amx")
  list(POP_FRONT extension name source)
  gllm_add_extension_kernels(simulated_${name} simulated_${name} ${source} avx512 -O0 -Wno-psabi)
  target_include_directories(simulated_${name} BEFORE PRIVATE simulated)
  target_link_libraries(check_kernels_simulated PRIVATE simulated_${name})
endforeach()
target_compile_definitions(check_kernels_simulated PRIVATE GLLM_SIMULATED_EXTENSIONS)

if(TARGET gllm_avx2)
  set(avx2_flags -O0 -mavx2 -mfma -mf16c)
  gllm_add_kernels(unoptimized_avx2 avx2 ${avx2_flags})
  gllm_add_extension_kernels(simulated_avx_vnni simulated_avx_vnni avx_vnni avx2 ${avx2_flags}
    -include ${PROJECT_SOURCE_DIR}/simulated_avx_vnni.h)
  add_executable(check_kernels_avx_vnni check_kernels.cpp)
  target_compile_definitions(check_kernels_avx_vnni PRIVATE GLLM_SIMULATED_EXTENSIONS)
  target_link_libraries(check_kernels_avx_vnni PRIVATE simulated_avx_vnni unoptimized_avx2 gllm_portable)
endif()
