// Which build of the int8 kernels runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/int8.h"
#include "torch_rnn/api.h"

namespace torch_rnn::cpu {

struct Int8Form {
  const char* name;
  const char* instruction_set;  // the one that it goes with
  const Int8Kernels* kernels;
};

// The best one that this CPU can run beside the active instruction set.
TORCH_RNN_API const Int8Form& active_int8_form();

// For tests: all that this CPU can run, and a way to have one of them in place of the best.
TORCH_RNN_API std::vector<std::string> runnable_int8_forms();
TORCH_RNN_API void force_int8_form(const std::optional<std::string>& name);

}  // namespace torch_rnn::cpu
