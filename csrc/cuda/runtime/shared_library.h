// NVIDIA's libraries are opened at run time, so that one build serves machines with and without them.
#pragma once

#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "torch_rnn/api.h"

namespace torch_rnn::cuda {

// A library is missing, or one of its functions has failed.
struct TORCH_RNN_API RuntimeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Never closed. The arguments of a function must have the types that its header declares, with `int` for an enum and
// `void*` for a handle. The emulator defines the same functions with NVIDIA's headers, which checks that.
class TORCH_RNN_API SharedLibrary {
 public:
  // A function that returns zero for success.
  template <class... Arguments>
  struct Function {
    int status(Arguments... arguments) const { return address(arguments...); }

    void operator()(Arguments... arguments) const {
      if (const int code = status(arguments...); code != 0)
        throw RuntimeError(c10::str(name, " failed: ", library->describe(code), " (", code, ")"));
    }

    const SharedLibrary* library;
    const char* name;
    int (*address)(Arguments...) = library->find<int(Arguments...)>(name);
  };

  explicit SharedLibrary(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw RuntimeError(dlerror());
  }
  SharedLibrary(const SharedLibrary&) = delete;
  SharedLibrary& operator=(const SharedLibrary&) = delete;
  virtual ~SharedLibrary() = default;

  template <class Signature>
  Signature* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) throw RuntimeError(c10::str("the installed CUDA has no ", name));
    return reinterpret_cast<Signature*>(symbol);
  }

 private:
  virtual const char* describe(int /*status*/) const { return "error"; }

  void* handle_;
};

// The name of one of the CUDA libraries that torch has loaded, such as "nvrtc".
TORCH_RNN_API std::string torchs_library(const char* name);

}  // namespace torch_rnn::cuda
