// Compiles generated source with NVRTC. It needs neither a GPU nor a toolkit.
#pragma once

#include "cuda/runtime/shared_library.h"

namespace torch_rnn::cuda {

class TORCH_RNN_API Nvrtc : SharedLibrary {
 public:
  struct Binary {
    std::string image, log;
  };

  using SharedLibrary::SharedLibrary;

  // Machine code if NVRTC knows the architecture, or else PTX for the latest earlier one. Throws `RuntimeError`.
  Binary compile(const std::string& source, int architecture) const;

  // The same, from the disk cache if that has it.
  std::string cached_image(const std::string& source, int architecture) const;

 private:
  const char* describe(int status) const override { return find<const char*(int)>("nvrtcGetErrorString")(status); }
  std::vector<std::string> options_for(int architecture) const;

  Function<int*, int*> version_{this, "nvrtcVersion"};
  Function<int*> count_architectures_{this, "nvrtcGetNumSupportedArchs"};
  Function<int*> list_architectures_{this, "nvrtcGetSupportedArchs"};
  Function<void**, const char*, const char*, int, const char* const*, const char* const*> create_{this,
                                                                                                  "nvrtcCreateProgram"};
  Function<void**> destroy_{this, "nvrtcDestroyProgram"};
  Function<void*, int, const char* const*> compile_{this, "nvrtcCompileProgram"};
};

// It changes with any of the headers that generated source includes.
const std::string& device_headers_digest();

// Writes the source and those headers into $TORCH_RNN_DUMP_DIR, if that is set.
void dump_source(const std::string& name, const std::string& source);

}  // namespace torch_rnn::cuda
