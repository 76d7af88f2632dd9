// Where vllm-gaudi relies on a card to accept what the CPU's kernels refuse.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/embedding.h>

#include "counters.h"
#include "tensors.h"

namespace bed {

// Padding is written as -1, which counts from the end. Indices may be int32.
inline void wrap_negative_index(const c10::FunctionSchema& schema, c10::IValue* arguments) {
  static const std::set<std::string> ops = {
      "aten::index_select", "aten::index_copy", "aten::index_copy_", "aten::index_reduce"};
  if (!ops.count(schema.name())) return;
  const at::Tensor& self = arguments[0].toTensor();
  if (self.dim() == 0) return;
  int64_t size = self.size(arguments[1].toInt());
  at::Tensor index = arguments[2].toTensor().to(c10::kLong);
  arguments[2] = index.add(index.lt(0).to(c10::kLong), size);
}

// An id outside the table gives a row of zeros: by Habana's TPC programming model, a read outside
// a tensor returns a padding value. BERT's embedding turns the padding id of -1 into such an id.
inline at::Tensor embedding(const at::Tensor& table, const at::Tensor& ids, int64_t, bool, bool) {
  TORCH_CHECK(
      table.is_privateuseone() && ids.is_privateuseone(),
      "Expected all tensors to be on the same device, but aten::embedding got some on the cpu");
  counters.note_call("aten::embedding", {table, ids});
  int64_t size = table.size(0);
  at::Tensor index = on_host(ids).to(c10::kLong);
  at::Tensor is_outside = index.lt(-size).logical_or(index.ge(size));
  at::Tensor rows = at::embedding(on_host(table).detach(), index.remainder(size));
  return on_device(rows.masked_fill(is_outside.unsqueeze(-1), 0));
}

// A class of -1 gives a row of zeros.
inline at::Tensor one_hot(const at::Tensor& classes, int64_t count) {
  if (count < 0) count = classes.max().item<int64_t>() + 1;
  return classes.unsqueeze(-1).eq(at::arange(count, classes.options())).to(c10::kLong);
}

// The product of bfloat16 matrices may be kept in float32.
inline at::Tensor& bmm_out(const at::Tensor& left, const at::Tensor& right, at::Tensor& out) {
  TORCH_CHECK(
      left.is_privateuseone() && right.is_privateuseone() && out.is_privateuseone(),
      "Expected all tensors to be on the same device, but aten::bmm got some on the cpu");
  TORCH_CHECK(left.dtype() == right.dtype(), "aten::bmm needs matrices of one dtype");
  counters.note_call("aten::bmm", {left, right});
  at::Tensor result = on_host(out);
  at::bmm_out(result, on_host(left).to(out.dtype()), on_host(right).to(out.dtype()));
  follow(result, out);
  return out;
}

}  // namespace bed
