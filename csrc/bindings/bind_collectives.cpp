// Checks the arguments of the all-reduce. A SharedGroup keeps its memory alive.

#include "bindings/bindings.h"
#include "runtime/shared_group.h"

namespace NYBBLE_ISA {
namespace checked {

void shared_group(SharedGroup* self, Array memory, int rank, int size, int64_t timeout_seconds) {
  Arguments arguments;
  require_size(size, "size");
  require(rank >= 0 && rank < size, "rank", "is not in the group");
  require_size(timeout_seconds, "timeout_seconds");
  auto* bytes = arguments.data<uint8_t>(memory, "memory", {size * int64_t{sizeof(SharedGroup::Member)}});
  require(reinterpret_cast<uintptr_t>(bytes) % alignof(SharedGroup::Member) == 0, "memory", "is not aligned");
  new (self) SharedGroup(reinterpret_cast<SharedGroup::Member*>(bytes), rank, size, timeout_seconds);
}

void all_reduce(Kernels& kernels, const SharedGroup& group, Array x) {
  Arguments arguments;
  float* const values = arguments.data<float>(x, "x", {kAny, kAny});
  const int64_t width = x.shape(1);
  kernels.submit(arguments, x, [=](Pool&, int64_t rows) { group.all_reduce(values, rows * width); });
}

}  // namespace checked

void bind_collectives(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  module.attr("MEMBER_BYTES") = sizeof(SharedGroup::Member);
  nanobind::class_<SharedGroup>(module, "SharedGroup")
      .def("__init__", &checked::shared_group, nanobind::keep_alive<1, 2>());
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PeerTimeout& error) {
      PyErr_SetString(nanobind::module_::import_("nybble.core.errors").attr("PeerError").ptr(), error.what());
    }
  });
  kernels.def("all_reduce", &checked::all_reduce);
}

}  // namespace NYBBLE_ISA
