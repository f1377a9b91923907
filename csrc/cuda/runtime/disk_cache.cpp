#include "cuda/runtime/disk_cache.h"

#include <c10/util/env.h>
#include <c10/util/hash.h>

#include <fstream>
#include <random>
#include <sstream>

namespace torch_rnn::cuda {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> path_for(const std::string& key) {
  for (const auto& [variable, folder] : {std::pair("TORCH_RNN_CACHE_DIR", ""),
                                         {"XDG_CACHE_HOME", "torch_rnn/cuda"},
                                         {"HOME", ".cache/torch_rnn/cuda"}}) {
    const std::string root = c10::utils::get_env(variable).value_or("");
    if (!root.empty()) return fs::path(root) / folder / digest_of(key);
  }
  return {};
}

}  // namespace

std::string digest_of(const std::string& text) { return c10::sha1(text).str(); }

std::optional<std::string> read_cached(const std::string& key) {
  const std::optional<fs::path> path = path_for(key);
  if (!path) return {};
  std::ifstream file(*path, std::ios::binary);
  std::string checksum;
  std::ostringstream value;
  if (!std::getline(file, checksum) || !(value << file.rdbuf()) || checksum != digest_of(key + value.str())) return {};
  return value.str();
}

void write_cached(const std::string& key, const std::string& value) {
  if (const std::optional<fs::path> path = path_for(key)) replace_file(*path, digest_of(key + value) + "\n" + value);
}

bool replace_file(const fs::path& path, const std::string& contents) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  // Process ids repeat among the containers that share a folder.
  const fs::path draft = fs::path(path) += "." + std::to_string(std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file) fs::rename(draft, path, error);
  if (file && !error) return true;
  fs::remove(draft, error);
  return false;
}

}  // namespace torch_rnn::cuda
