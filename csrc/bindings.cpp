#include "bindings.h"

namespace NYBBLE_ISA {

void check_indices(const char* what, const int32_t* indices, int64_t count, int64_t low, int64_t high) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < low || indices[i] >= high) {
      throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is out of range");
    }
  }
}

}  // namespace NYBBLE_ISA

// The indirection expands NYBBLE_MODULE before NB_MODULE pastes it into names.
#define NYBBLE_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

NYBBLE_DEFINE_MODULE(NYBBLE_MODULE, module) {
  using namespace NYBBLE_ISA;
  nanobind::class_<Tape>(module, "Tape");
  nanobind::class_<Kernels> kernels(module, "Kernels");
  kernels.def(nanobind::init<int>())
      .def("start_tape", &Kernels::start_tape)
      .def("finish_tape", &Kernels::finish_tape)
      .def("replay", &Kernels::replay);
  bind_products(module, kernels);
  bind_attention(module, kernels);
  bind_small_operations(module, kernels);
}
