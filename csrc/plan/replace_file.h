// Writes a file all at once or not at all.
#pragma once

#include <filesystem>
#include <string_view>

namespace torch_rnn {

// Readers see the old content or the new, also after a failure or a crash. A symbolic link is followed, and an old file
// hands on its permissions. A pipe or a device is written directly. Throws a std::system_error.
void replace_file(const std::filesystem::path& path, std::string_view content);

}  // namespace torch_rnn
