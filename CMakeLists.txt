cmake_minimum_required(VERSION 3.25.2)
# Only Apple's platforms read this. torch's current wheels need macOS 14 too, and so do the Metal kernels.
if(NOT DEFINED ENV{MACOSX_DEPLOYMENT_TARGET})
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that the modules load on")
endif()
project(gllm_ext LANGUAGES CXX)

option(GLLM_MODULE "Build the Python module, not only the kernels" ON)
option(GLLM_WERROR "Treat warnings as errors" OFF)
set(GLLM_ONLY_ISA "" CACHE STRING "Leave out all instruction sets but this one, its relatives and the reference")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache NO_CMAKE_SYSTEM_PATH)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

if(APPLE)
  include(csrc/build/torch_openmp.cmake)
else()
  find_package(OpenMP REQUIRED)
endif()
if(GLLM_MODULE)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
elseif(NOT Python_EXECUTABLE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
endif()

set(GRIDS ${PROJECT_BINARY_DIR}/generated/gllm/grids.h)
add_custom_command(
  OUTPUT ${GRIDS}
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/csrc/build/write_grids.py ${GRIDS}
  DEPENDS csrc/build/write_grids.py)
add_custom_target(gllm_grids DEPENDS ${GRIDS})

add_library(gllm_headers INTERFACE)
add_dependencies(gllm_headers gllm_grids)
target_include_directories(gllm_headers INTERFACE csrc csrc/include ${PROJECT_BINARY_DIR}/generated)
# Every fused multiply-add is written out, so that results do not depend on which ones a compiler would fuse.
target_compile_options(gllm_headers INTERFACE -Wall -Wextra -ffp-contract=off $<$<BOOL:${GLLM_WERROR}>:-Werror>)

add_library(gllm_portable STATIC
  csrc/cpu/attention/attention.cpp
  csrc/cpu/attention/append_kv.cpp
  csrc/cpu/plan/attend.cpp
  csrc/cpu/plan/matmuls.cpp
  csrc/cpu/plan/routing.cpp
  csrc/cpu/plan/rows.cpp
  csrc/cpu/plan/states.cpp
  csrc/cpu/plan/step.cpp
  csrc/cpu/matmul/experts.cpp
  csrc/cpu/matmul/linear.cpp
  csrc/cpu/matmul/lut.cpp
  csrc/cpu/quantize/quantize.cpp
  csrc/cpu/quantize/rescale.cpp
  csrc/cpu/reference/attention.cpp
  csrc/cpu/reference/reference.cpp
  csrc/cpu/reference/ops.cpp
  csrc/cpu/reference/recurrent.cpp
  csrc/cpu/matmul/repack.cpp
  csrc/cpu/matmul/activation_quant.cpp
  csrc/cpu/ops/ops.cpp
  csrc/cpu/ops/sample.cpp
  csrc/cpu/recurrent/recurrent.cpp
  csrc/cpu/sparse/metadata.cpp
  csrc/cpu/quantize/validate.cpp)
target_link_libraries(gllm_portable PUBLIC gllm_headers OpenMP::OpenMP_CXX)

add_library(gllm_portable_quantizers OBJECT csrc/cpu/quantize/instantiate.cpp)
target_link_libraries(gllm_portable_quantizers PRIVATE gllm_headers)
target_compile_definitions(gllm_portable_quantizers PRIVATE GLLM_ISA=portable GLLM_ISA_HEADER="cpu/isa/portable.h")
target_sources(gllm_portable PRIVATE $<TARGET_OBJECTS:gllm_portable_quantizers>)

add_library(gllm_cpu STATIC csrc/cpu/isa/dispatch.cpp)
target_link_libraries(gllm_cpu PUBLIC gllm_portable)

include(csrc/build/isas.cmake)

# Most of a binding's compile time goes to pybind11's headers, so each target gets a unity build. The `_apart` target is
# never built: it only gives clang-tidy a compile command for each source.
function(gllm_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  get_target_property(sources ${target} SOURCES)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  add_library(${target}_apart OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${target}_apart PRIVATE ${libraries})
endfunction()

if(GLLM_MODULE)
  add_library(gllm_bindings STATIC
    csrc/bindings/common/arguments.cpp
    csrc/bindings/common/attention.cpp
    csrc/bindings/common/tile_configs.cpp
    csrc/bindings/common/quantize_arguments.cpp
    csrc/bindings/common/ops_arguments.cpp
    csrc/bindings/common/recurrent.cpp
    csrc/bindings/common/storage.cpp
    csrc/bindings/common/strided.cpp
    csrc/bindings/common/tensor.cpp)
  target_link_libraries(gllm_bindings PUBLIC gllm_headers pybind11::pybind11 ${CMAKE_DL_LIBS})
  gllm_compile_as_one(gllm_bindings)

  pybind11_add_module(_native NO_EXTRAS
    csrc/bindings/cpu/attention.cpp
    csrc/bindings/cpu/calls.cpp
    csrc/bindings/cpu/formats.cpp
    csrc/bindings/cpu/module.cpp
    csrc/bindings/cpu/pages.cpp
    csrc/bindings/cpu/plan.cpp
    csrc/bindings/cpu/process.cpp
    csrc/bindings/cpu/quantize.cpp
    csrc/bindings/cpu/ops.cpp
    csrc/bindings/cpu/recurrent.cpp
    csrc/bindings/cpu/sample.cpp
    csrc/bindings/cpu/sparse.cpp
    csrc/bindings/cpu/step.cpp)
  target_link_libraries(_native PRIVATE gllm_cpu gllm_bindings)
  gllm_compile_as_one(_native)

  add_subdirectory(csrc/cuda)
endif()
