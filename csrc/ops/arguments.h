// Between a boxed operator's stack and a Call. Arguments are matched to the rows of the option table by name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "common/call.h"
#include "torch_rnn/api.h"

namespace torch_rnn {

// Reads the arguments at the top of the stack and pops them. Those that are no field of a Call are returned in
// `others`, in order.
Call pop_call(const c10::OperatorHandle& op, torch::jit::Stack& stack, torch::jit::Stack* others = nullptr);

// Sets the field of this name, or raises.
TORCH_RNN_API void set_field(Call& call, std::string_view name, const c10::IValue& value);

// For operators that return Tensor[]. The second is for those whose arguments are all fields.
Tensors call_operator(const c10::OperatorHandle& op, torch::jit::Stack arguments);
Tensors call_operator(const c10::OperatorHandle& op, const Call& call);

c10::OperatorHandle find_operator(const char* name);

}  // namespace torch_rnn
