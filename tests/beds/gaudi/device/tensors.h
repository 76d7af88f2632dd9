// The dtypes that the device holds, and one piece of memory seen from either side.
#pragma once

#include <ATen/core/Tensor.h>

#include "hardware.h"

namespace bed {

inline c10::ScalarType stored_as(c10::ScalarType dtype) {
  TORCH_CHECK(!c10::isComplexType(dtype), "An HPU has no complex dtypes, but got ", dtype);
  return dtype == c10::kDouble ? c10::kFloat : dtype;
}

// Points at the storage's bytes, and keeps them alive.
inline c10::DataPtr borrow(const c10::Storage& storage, c10::Device device) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return {storage.mutable_data(), new c10::Storage(storage), release, device};
}

inline void copy_layout(const at::Tensor& source, const at::Tensor& target) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(
      source.sizes(), source.strides(), source.storage_offset());
}

inline at::Tensor seen_from(c10::Device device, const at::Tensor& tensor) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t(),
      tensor.storage().nbytes(),
      borrow(tensor.storage(), device),
      device.is_cpu() ? c10::GetDefaultCPUAllocator() : &allocator,
      /*resizable=*/true);
  c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  copy_layout(tensor, twin);
  return twin;
}

inline at::Tensor on_host(const at::Tensor& tensor) {
  stored_as(tensor.scalar_type());
  return seen_from(c10::kCPU, tensor);
}

inline at::Tensor on_device(const at::Tensor& tensor) {
  return seen_from(kHpu, tensor.to(stored_as(tensor.scalar_type())));
}

// A kernel may resize a tensor that it writes to, and may move it to do so.
inline void follow(const at::Tensor& host, const at::Tensor& device) {
  if (host.storage().data() != device.storage().data()) {
    device.storage().set_data_ptr_noswap(borrow(host.storage(), kHpu));
    device.storage().set_nbytes(host.storage().nbytes());
  }
  bool same = host.sizes() == device.sizes() && host.strides() == device.strides();
  if (!same) copy_layout(host, device);
}

}  // namespace bed
