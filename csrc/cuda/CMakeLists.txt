# The CUDA kernels. They are a module of their own, so that running on the CPU needs no CUDA runtime.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and gllm_ext needs 12.4 or later. "
                      "Name another in CUDACXX, or set GLLM_BUILD_CUDA=0 to build for the CPU alone.")
endif()
find_package(CUDAToolkit REQUIRED)

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/targets.py ${CMAKE_CUDA_COMPILER}
  OUTPUT_VARIABLE family_targets
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT family_targets all_targets)
message(STATUS "CUDA targets: ${all_targets}")

if(GLLM_WERROR)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/strict.py)
endif()

# Every target keeps its PTX, as text: later GPUs compile it, and the tests execute it.
function(gllm_compile_for library targets)
  set(flags --no-compress --expt-relaxed-constexpr -fmad=false -Xptxas=-warn-spills,-warn-lmem-usage
            -Wno-deprecated-gpu-targets $<$<BOOL:${GLLM_WERROR}>:-Werror=all-warnings>)
  separate_arguments(targets)
  foreach(target ${targets})
    string(REPLACE "sm_" "compute_" virtual ${target})
    list(APPEND flags -gencode=arch=${virtual},code=${virtual})
    if(NOT target STREQUAL virtual)
      list(APPEND flags -gencode=arch=${virtual},code=${target})
    endif()
  endforeach()
  target_compile_options(${library} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR}/gllm_ext/include)
  target_link_libraries(${library} PUBLIC gllm_headers CUDA::cudart)
endfunction()

add_library(gllm_cuda STATIC
  attention/attention.cpp attention/decode.cu attention/prompt.cu
  gemv.cu dequantize.cu dense.cu lookup.cu quantize.cu repack.cu launch.cpp tensor_map.cpp
  gemm/activations.cu gemm/gemm.cpp gemm/passes.cu spread.cu
  rows/elementwise.cu rows/reductions.cu)
gllm_compile_for(gllm_cuda "${all_targets}")
list(JOIN family_targets "\",\"" quoted_targets)
set_property(SOURCE gemm/gemm.cpp PROPERTY COMPILE_DEFINITIONS GLLM_GEMM_TARGETS="${quoted_targets}")
target_compile_definitions(gllm_cuda INTERFACE GLLM_CUDA_TARGETS="${all_targets}")

# The next family of GEMMs, in the order of tiling.h. Further arguments are its shards, as in problem.h.
macro(gllm_add_family family source)
  list(POP_FRONT family_targets targets)
  if(targets)
    foreach(shard ${ARGN})
      add_library(gllm_${family}_${shard} OBJECT gemm/${source})
      gllm_compile_for(gllm_${family}_${shard} "${targets}")
      target_compile_definitions(gllm_${family}_${shard} PRIVATE GLLM_GEMM_FAMILY=${family} GLLM_GEMM_SHARD=${shard})
      target_sources(gllm_cuda PRIVATE $<TARGET_OBJECTS:gllm_${family}_${shard}>)
    endforeach()
  endif()
endmacro()

gllm_add_family(sm70 wmma.cu f16)
gllm_add_family(sm75 mma.cu f16 others)
gllm_add_family(sm80 mma.cu f16 bf16 tf32 others)
gllm_add_family(sm89 mma.cu others)
gllm_add_family(sm120 mma.cu others)
gllm_add_family(sm90 wgmma.cu f16 bf16 tf32 others)
gllm_add_family(sm100 tcgen05.cu f16 bf16 tf32 others)
gllm_add_family(sm100a tcgen05.cu others)

pybind11_add_module(_native_cuda NO_EXTRAS
  ../bindings/cuda_attention.cpp
  ../bindings/cuda_calls.cpp
  ../bindings/cuda_errors.cpp
  ../bindings/cuda_module.cpp
  ../bindings/cuda_products.cpp
  ../bindings/cuda_quantize.cpp
  ../bindings/cuda_rows.cpp
  ../bindings/cuda_weights.cpp)
target_link_libraries(_native_cuda PRIVATE gllm_cuda gllm_bindings)
gllm_compile_as_one(_native_cuda)
# The runtime is torch's if that has the same major version, and otherwise the toolkit's.
cmake_path(GET CUDA_cudart_LIBRARY PARENT_PATH runtime_folder)
set_target_properties(_native_cuda PROPERTIES BUILD_RPATH ${runtime_folder} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
