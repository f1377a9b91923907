#include "plan/replace_file.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <random>
#include <tuple>

namespace torch_rnn {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { std::ignore = std::fclose(file); }
};
using OpenFile = std::unique_ptr<std::FILE, Close>;

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

OpenFile opened(const fs::path& path, const char* mode) {
  OpenFile file(std::fopen(path.c_str(), mode));
  check(file != nullptr);
  return file;
}

void write_all(const OpenFile& file, std::string_view content) {
  check(std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() && std::fflush(file.get()) == 0);
}

}  // namespace

void replace_file(const fs::path& path, std::string_view content) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  check(exists || errno == ENOENT);
  if (exists && !S_ISREG(old.st_mode)) return write_all(opened(path, "wbe"), content);
  check(!exists || access(path.c_str(), W_OK) == 0);  // a rename would pass over a file's write protection

  fs::path target = path;
  while (fs::is_symlink(target)) target = target.parent_path() / fs::read_symlink(target);
  std::random_device random;
  const fs::path temporary =
      target.parent_path() / (".torch_rnn-" + std::to_string(random()) + std::to_string(random()));
  const OpenFile file = opened(temporary, "wbxe");
  auto removal = c10::make_scope_exit([&] { unlink(temporary.c_str()); });
  const int descriptor = fileno(file.get());
  if (exists) {  // as far as this user and this file system allow
    if (fchown(descriptor, old.st_uid, old.st_gid) != 0) std::ignore = fchown(descriptor, -1, old.st_gid);
    std::ignore = fchmod(descriptor, old.st_mode & ACCESSPERMS);
  }
  write_all(file, content);
  check(fsync(descriptor) == 0);
  fs::rename(temporary, target);
  removal.release();
}

}  // namespace torch_rnn
