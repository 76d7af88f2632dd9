// Runs any op with the CPU's kernel, on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "counters.h"
#include "leniency.h"
#include "tensors.h"

namespace bed {

// Applies `change` to the tensors in an argument or a result.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// One op's arguments on their way to the host, and its results on their way back.
class Call {
 public:
  explicit Call(const c10::FunctionSchema& schema) : schema_(schema) {}

  c10::IValue to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isInt() && argument.name() == "dtype") return stored_as(value.toScalarType());
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return admit_from_host(argument, tensor);
      device_.push_back(tensor);
      host_.push_back(on_host(tensor));
      return host_.back();
    });
  }

  void finish() {
    for (size_t i = 0; i < host_.size(); ++i) follow(host_[i], device_[i]);
    counters.note_call(schema_.name(), device_);
  }

  at::Tensor to_device(const at::Tensor& result) const {
    for (size_t i = 0; i < host_.size(); ++i) {
      if (result.is_same(host_[i])) return device_[i];
    }
    return on_device(result);
  }

 private:
  // As on any accelerator, only scalars and the subscripts of `x[...]` may stay on the host.
  at::Tensor admit_from_host(const c10::Argument& argument, const at::Tensor& tensor) const {
    bool is_subscript = argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
    TORCH_CHECK(
        tensor.dim() == 0 || is_subscript,
        "Expected all tensors to be on the same device, but ", schema_.name(), " got its ",
        argument.name(), " on ", tensor.device(), " and others on hpu:0");
    return tensor;
  }

  const c10::FunctionSchema& schema_;
  std::vector<at::Tensor> device_;
  std::vector<at::Tensor> host_;
};

// These touch no element, so the CPU's kernel works on the device's tensor as it is.
inline bool only_changes_layout(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  if (name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to") return true;
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias != nullptr && !alias->isWrite();
}

// The host must wait for these to learn a value, or the size of the result.
inline bool reads_the_device(const c10::OperatorHandle& op) {
  if (op.schema().name() == "aten::index") return false;  // A mask counts as its `nonzero`.
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

inline void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  // vLLM registers its own ops under the key of Habana's real device.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::HPU)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::HPU, *stack);
  }
  if (only_changes_layout(schema)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
    if (stack->back().isTensor()) stored_as(stack->back().toTensor().scalar_type());
    return;
  }
  if (reads_the_device(op)) counters.note_read();

  Call call(schema);
  size_t first = stack->size() - schema.arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = call.to_host(schema.arguments()[i - first], (*stack)[i]);
  }
  wrap_negative_index(schema, stack->data() + first);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.finish();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& x) { return call.to_device(x); });
  }
}

}  // namespace bed
