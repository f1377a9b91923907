#include "cuda/library.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <dlfcn.h>
#include <unistd.h>

#include <list>

namespace torch_rnn::cuda {
namespace {

std::atomic<const Launchers*> emulated = nullptr;
std::atomic<Gpu*> emulated_gpu = nullptr;

const Launchers* load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, kLaunchersSymbol) : nullptr;
  TORCH_CHECK(symbol != nullptr, "torch_rnn: the CUDA kernels do not load; rebuild the package for this torch. ",
              dlerror());
  return reinterpret_cast<const Launchers* (*)()>(symbol)();
}

const Launchers* gpu_launchers() {
  static const Launchers* const table = []() -> const Launchers* {
    Dl_info self{};
    if (dladdr(reinterpret_cast<void*>(&load), &self) == 0) return nullptr;
    const std::string own = self.dli_fname, path = own.substr(0, own.rfind('/') + 1) + "libtorch_rnn_cuda.so";
    return access(path.c_str(), F_OK) == 0 ? load(path) : nullptr;
  }();
  return table;
}

// Never destroyed: the driver may be gone when the process ends.
Gpu* real_gpu(at::DeviceIndex index) {
  static std::mutex mutex;
  static std::array<Gpu*, std::numeric_limits<at::DeviceIndex>::max() + 1> gpus{};
  const std::scoped_lock lock(mutex);
  Gpu*& gpu = gpus.at(index);
  return gpu != nullptr ? gpu : gpu = new Gpu(index, "");
}

// Without the runtime. torch 2.11 cannot tell.
template <class Stream>
bool may_be_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return true;
}

}  // namespace

std::atomic<bool>& cpu_stands_in() {
  static std::atomic<bool> value = false;
  return value;
}

const Launchers* launchers() { return cpu_stands_in() ? emulated.load() : gpu_launchers(); }

bool is_traced(const at::Tensor& tensor) {
  using Key = c10::impl::TorchDispatchModeKey;
  if (!at::isTensorSubclassLike(tensor)) return false;
  if (!c10::impl::dispatch_mode_enabled() || !(tensor.key_set() & at::kTensorSubclassLike).empty()) return true;
  return std::ranges::any_of(std::array{Key::FAKE, Key::PROXY, Key::FUNCTIONAL},
                             [](Key key) { return c10::impl::TorchDispatchModeTLS::get_mode(key).has_value(); });
}

bool has_runtime() {
  const auto& hooks = at::detail::getCUDAHooks();
  return cpu_stands_in() ? emulated_gpu != nullptr : hooks.hasCUDART() && !hooks.hasROCM();
}

Gpu* gpu_of(const at::Tensor& tensor) {
  if (!has_runtime() || is_traced(tensor)) return nullptr;
  return cpu_stands_in() ? emulated_gpu.load() : real_gpu(tensor.device().index());
}

bool has_kernels_for(const at::Tensor& tensor) {
  if (launchers() == nullptr || is_traced(tensor)) return launchers() != nullptr;
  const c10::DeviceGuard on_device(tensor.device());
  return launchers()->covers_device();
}

bool may_be_captured(const at::Tensor& tensor) {
  const c10::DeviceGuard on_device(tensor.device());
  if (const Gpu* gpu = gpu_of(tensor)) return gpu->is_capturing();
  return tensor.is_cuda() && may_be_capturing(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(tensor.device()));
}

// The earlier ones are kept, since their addresses are keys.
void load_emulator(const std::string& path, bool has_precompiled_kernels) {
  static std::list<Gpu> gpus;
  emulated = path.empty() || !has_precompiled_kernels ? nullptr : load(path);
  emulated_gpu = path.empty() ? nullptr : &gpus.emplace_back(0, path);
}

bool has_gpu_kernels() { return gpu_launchers() != nullptr; }

}  // namespace torch_rnn::cuda
