#include "bindings/cpu_attention.h"

#include <string>

#include "bindings/attention.h"
#include "bindings/cpu_calls.h"
#include "cpu/attention/attention.h"
#include "cpu/reference/attention.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

void check_key_lengths(const Attention& call) {
  if (call.key_lengths == nullptr) return;
  for (int64_t batch = 0; batch < call.batch; ++batch) {
    if (const int64_t length = call.key_lengths[batch]; length < 0 || length > call.keys) {
      throw py::value_error("key_lengths holds " + std::to_string(length) + ", but there are " +
                            std::to_string(call.keys) + " keys");
    }
  }
}

void attention(py::handle q, py::handle k, py::handle v, py::handle mask, py::handle key_lengths, bool is_causal,
               float scale, int64_t window, float softcap, py::handle out, int threads) {
  const Attention call = view_attention(q, k, v, mask, key_lengths, is_causal, scale, window, softcap, out);
  check_key_lengths(call);
  threads = check_threads(threads);
  if (call.out.data == nullptr) return;
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  if (isa != nullptr) {
    cpu::attention(*isa, call, threads);
  } else {
    cpu::reference::attention(call, threads);
  }
}

}  // namespace

void define_cpu_attention(py::module_& module) { module.def("attention", attention); }

}  // namespace gllm::bindings
