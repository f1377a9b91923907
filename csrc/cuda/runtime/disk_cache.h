// Keeps compiled kernels and measured choices from one process to the next, in $TORCH_RNN_CACHE_DIR, or else in
// torch_rnn/cuda under $XDG_CACHE_HOME or ~/.cache.
//
// Any number of processes may share it: an entry is written whole and then renamed, and carries a checksum. It only
// saves time, so a folder that cannot be read or written is no error.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace torch_rnn::cuda {

// 40 hexadecimal digits.
std::string digest_of(const std::string& text);

std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& value);

// Readers see the old file or the new one. Makes its folder. Returns whether it has succeeded.
bool replace_file(const std::filesystem::path& path, const std::string& contents);

}  // namespace torch_rnn::cuda
