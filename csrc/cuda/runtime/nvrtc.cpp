#include "cuda/runtime/nvrtc.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include "cuda/runtime/device_headers.h"
#include "cuda/runtime/disk_cache.h"

namespace torch_rnn::cuda {

std::string torchs_library(const char* name) {
  return c10::str("lib", name, ".so.", at::detail::getCUDAHooks().versionCUDART() / 1000);
}

const std::string& device_headers_digest() {
  static const std::string digest = [] {
    std::string all;
    for (const DeviceHeader& header : device_headers()) all += header.text;
    return digest_of(all);
  }();
  return digest;
}

// The first names the architecture.
std::vector<std::string> Nvrtc::options_for(int architecture) const {
  int count = 0, nearest = 0;
  count_architectures_(&count);
  std::vector<int> known(count);
  list_architectures_(known.data());
  for (const int each : known) nearest = each <= architecture ? std::max(nearest, each) : nearest;
  if (nearest == 0) throw RuntimeError(c10::str("this NVRTC does not compile for sm_", architecture));
  return {c10::str("--gpu-architecture=", nearest == architecture ? "sm_" : "compute_", nearest), "--std=c++17",
          "--fmad=false", "--ptxas-options=--verbose"};
}

Nvrtc::Binary Nvrtc::compile(const std::string& source, int architecture) const {
  std::vector<const char*> names, texts, words;
  for (const auto [name, text] : device_headers()) {
    names.push_back(name);
    texts.push_back(text);
  }
  const std::vector<std::string> options = options_for(architecture);
  for (const std::string& option : options) words.push_back(option.c_str());

  void* program = nullptr;
  create_(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data());
  const auto destroys = c10::make_scope_exit([&] { destroy_.status(&program); });
  const auto fetch = [&](const std::string& getter) {
    const std::string sizer = getter + "Size";
    size_t size = 0;
    Function<void*, size_t*>{this, sizer.c_str()}(program, &size);
    std::string bytes(size, '\0');
    Function<void*, char*>{this, getter.c_str()}(program, bytes.data());
    return bytes;
  };
  const int status = compile_.status(program, static_cast<int>(words.size()), words.data());
  std::string log = fetch("nvrtcGetProgramLog");
  std::erase(log, '\0');
  constexpr size_t kShownOfLog = 2000;
  if (status != 0) throw RuntimeError(c10::str("NVRTC failed: ", describe(status), ". ", log.substr(0, kShownOfLog)));
  return {fetch(options.front().find("=sm_") != std::string::npos ? "nvrtcGetCUBIN" : "nvrtcGetPTX"), log};
}

std::string Nvrtc::cached_image(const std::string& source, int architecture) const {
  int major = 0, minor = 0;
  version_(&major, &minor);
  const std::string key = c10::str("kernel ", major, ".", minor, " ", c10::Join(" ", options_for(architecture)), " ",
                                   device_headers_digest(), "\n", source);
  if (std::optional<std::string> image = read_cached(key)) return std::move(*image);
  std::string image = compile(source, architecture).image;
  write_cached(key, image);
  return image;
}

void dump_source(const std::string& name, const std::string& source) {
  const std::filesystem::path folder = c10::utils::get_env("TORCH_RNN_DUMP_DIR").value_or("");
  if (folder.empty()) return;
  constexpr size_t kDigits = 8;
  bool is_written = replace_file(folder / c10::str(name, "_", digest_of(source).substr(0, kDigits), ".cu"), source);
  for (const auto [header, text] : device_headers()) is_written = is_written && replace_file(folder / header, text);
  if (is_written) return;
  TORCH_WARN("torch_rnn: cannot write a kernel's source into TORCH_RNN_DUMP_DIR, ", folder.string());
}

}  // namespace torch_rnn::cuda
