#pragma once

#include <memory>
#include <unordered_map>

namespace torch_rnn {

// What one thread has lately computed, by a key that has a `hash()`. When it is full it starts again.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  std::shared_ptr<const Value> find(const Key& key, const Make& make) {
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    if (known_.size() >= kMostEntries) known_.clear();
    return known_.emplace(key, std::make_shared<const Value>(make())).first->second;
  }

 private:
  static constexpr size_t kMostEntries = 256;

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash(); }
  };

  std::unordered_map<Key, std::shared_ptr<const Value>, Hash> known_;
};

}  // namespace torch_rnn
