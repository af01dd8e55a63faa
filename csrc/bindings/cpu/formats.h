#pragma once

#include <pybind11/pybind11.h>

namespace gllm::bindings {

void define_formats(pybind11::module_& module);

}  // namespace gllm::bindings
