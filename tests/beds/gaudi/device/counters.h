// The two costs that matter on a card: a read waits for it, and a new shape compiles a recipe.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>
#include <set>

namespace bed {

class Counters {
 public:
  void note_read() {
    std::lock_guard lock(mutex_);
    ++reads_;
  }

  void note_call(const std::string& op, const std::vector<at::Tensor>& tensors) {
    Signature signature;
    for (const at::Tensor& tensor : tensors) {
      signature.push_back(tensor.dim());
      signature.insert(signature.end(), tensor.sizes().begin(), tensor.sizes().end());
    }
    std::lock_guard lock(mutex_);
    signatures_[op].insert(std::move(signature));
  }

  int64_t reads() {
    std::lock_guard lock(mutex_);
    return reads_;
  }

  c10::Dict<std::string, int64_t> shapes() {
    std::lock_guard lock(mutex_);
    c10::Dict<std::string, int64_t> counts;
    for (const auto& [op, seen] : signatures_) counts.insert(op, seen.size());
    return counts;
  }

  void reset() {
    std::lock_guard lock(mutex_);
    reads_ = 0;
    signatures_.clear();
  }

 private:
  using Signature = std::vector<int64_t>;  // Each tensor's rank, then its sizes.

  std::mutex mutex_;
  int64_t reads_ = 0;
  std::map<std::string, std::set<Signature>> signatures_;
};

inline Counters counters;

}  // namespace bed
