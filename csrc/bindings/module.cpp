// Defines the Python module of one instruction set.

#include "bindings/bindings.h"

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
  bind_matmul(module, kernels);
  bind_attention(module, kernels);
  bind_recurrent(kernels);
  bind_elementwise(module, kernels);
  bind_collectives(module, kernels);
  bind_sampling(module, kernels);
}
