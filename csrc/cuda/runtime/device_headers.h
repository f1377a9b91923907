// The headers of cuda/device, as text in this library.
#pragma once

#include <span>

namespace torch_rnn::cuda {

struct DeviceHeader {
  const char *name, *text;
};

std::span<const DeviceHeader> device_headers();

}  // namespace torch_rnn::cuda
