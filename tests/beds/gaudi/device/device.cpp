// Registers the emulated device with torch. Loading the library is enough.

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "fallback.h"

namespace bed {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(
    c10::IntArrayRef size,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device>,
    std::optional<bool>,
    std::optional<c10::MemoryFormat> format) {
  c10::ScalarType stored = stored_as(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(size, &allocator, kKeys, stored, format);
}

at::Tensor empty_strided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device>,
    std::optional<bool>) {
  c10::ScalarType stored = stored_as(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, stored);
}

// The one op that may cross between host and device.
at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (target.is_cpu() && !non_blocking) counters.note_read();
  if (!target.is_cpu() && !source.is_cpu()) counters.note_call("aten::copy_", {source, target});
  at::Tensor from = source.is_cpu() ? source : on_host(source);
  at::Tensor to = target.is_cpu() ? target : on_host(target);
  to.copy_(from);
  return target;
}

torch::CppFunction cpu_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&fall_back>();
}

[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(kHpu.type(), &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(cpu_kernel());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("embedding", embedding);
  library.impl("one_hot", one_hot);
  library.impl("bmm.out", bmm_out);
  // Torch's generic versions of these would win over the fallback, and fail or round differently.
  for (const char* name : {"convolution", "native_layer_norm", "native_group_norm", "index_copy_"}) {
    library.impl(name, cpu_kernel());
  }
}

TORCH_LIBRARY(gaudi_bed, library) {
  library.def("reads", [] { return counters.reads(); });
  library.def("shapes", [] { return counters.shapes(); });
  library.def("reset", [] { counters.reset(); });
}

}  // namespace bed
