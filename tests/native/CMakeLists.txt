# Builds check_kernels for ISAs that the processor at hand may lack: cross-compiled, or over simulated intrinsics.
cmake_minimum_required(VERSION 3.24)
project(gllm_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(GLLM_MODULE OFF)
add_subdirectory(../.. gllm EXCLUDE_FROM_ALL)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_executable(check_kernels check_kernels.cpp)
target_link_libraries(check_kernels PRIVATE gllm_cpu)

gllm_add_kernels(simulated_avx512 avx512 -O1 -Wno-psabi)
target_include_directories(simulated_avx512 BEFORE PRIVATE simulated)
add_executable(check_simulated_avx512 check_kernels.cpp)
target_compile_definitions(check_simulated_avx512 PRIVATE GLLM_SIMULATED_AVX512)
target_link_libraries(check_simulated_avx512 PRIVATE simulated_avx512 gllm_portable)

add_executable(check_rows check_rows.cpp)
target_link_libraries(check_rows PRIVATE gllm_cpu)
add_executable(check_simulated_rows check_rows.cpp)
target_compile_definitions(check_simulated_rows PRIVATE GLLM_SIMULATED_AVX512)
target_link_libraries(check_simulated_rows PRIVATE simulated_avx512 gllm_portable)
