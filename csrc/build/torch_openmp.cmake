# Defines OpenMP::OpenMP_CXX on macOS, as the runtime that torch ships.
#
# Apple's tools have no runtime, and a second one beside torch's aborts the process. torch's own file cannot be linked:
# it is absent from an isolated build, and its install name is a path on the machine that built it. So the module links
# against a stub, and finds the library through its run paths. Leaving the symbols undefined would instead bind them to
# whichever runtime was loaded first, such as scikit-learn's.
set(GLLM_SITE_PACKAGES "" CACHE STRING "The folders that may hold torch, if it is not beside the installed package")

add_library(OpenMP::OpenMP_CXX INTERFACE IMPORTED)
# Apple's driver refuses -fopenmp, but the compiler behind it does not.
target_compile_options(OpenMP::OpenMP_CXX INTERFACE "SHELL:-Xclang -fopenmp")
target_link_libraries(OpenMP::OpenMP_CXX INTERFACE ${CMAKE_CURRENT_LIST_DIR}/libomp.tbd)
foreach(folder @loader_path/.. ${GLLM_SITE_PACKAGES})
  target_link_options(OpenMP::OpenMP_CXX INTERFACE "LINKER:-rpath,${folder}/torch/lib")
endforeach()
