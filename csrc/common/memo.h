#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

namespace torch_rnn {

// What one thread has lately computed, by a key that has a `hash()`. When it is full it starts again.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  std::shared_ptr<const Value> find(const Key& key, const Make& make) {
    std::shared_ptr<const Value> found = peek(key);
    return found ? found : keep(key, std::make_shared<const Value>(make()));
  }

  // Like `find`, but what one thread has computed serves the others too. Some programs, such as those with
  // DataParallel, start a thread for each call. A thread that has met the key before takes no lock.
  template <class Make>
  std::shared_ptr<const Value> find_shared(const Key& key, const Make& make) {
    if (std::shared_ptr<const Value> own = peek(key)) return own;
    static std::mutex mutex;
    static auto* const shared = new Memo;  // never destroyed, since threads may outlive the statics
    std::unique_lock lock(mutex);
    std::shared_ptr<const Value> found = shared->peek(key);
    if (!found) {
      lock.unlock();
      found = std::make_shared<const Value>(make());
      lock.lock();
    }
    return keep(key, shared->keep(key, std::move(found)));
  }

 private:
  static constexpr size_t kMostEntries = 256;

  std::shared_ptr<const Value> peek(const Key& key) const {
    const auto found = known_.find(key);
    return found != known_.end() ? found->second : nullptr;
  }

  // An earlier value prevails.
  std::shared_ptr<const Value> keep(const Key& key, const std::shared_ptr<const Value>& value) {
    if (known_.size() >= kMostEntries) known_.clear();
    return known_.try_emplace(key, value).first->second;
  }

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash(); }
  };

  std::unordered_map<Key, std::shared_ptr<const Value>, Hash> known_;
};

}  // namespace torch_rnn
