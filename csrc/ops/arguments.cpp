#include "ops/arguments.h"

#include <string_view>
#include <unordered_map>

#include "common/option_table.h"

namespace torch_rnn {
namespace {

// The table's row for each of an operator's arguments, or null. Operators live as long as the process, and are few.
const std::vector<const Argument*>& rows_of(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<const c10::FunctionSchema*, std::vector<const Argument*>> known;
  const auto [entry, is_new] = known.try_emplace(&op.schema());
  for (size_t index = 0; is_new && index < op.schema().arguments().size(); ++index) {
    entry->second.push_back(find_argument(op.schema().arguments()[index].name()));
  }
  return entry->second;
}

}  // namespace

Call pop_call(const c10::OperatorHandle& op, torch::jit::Stack& stack, torch::jit::Stack* others) {
  const std::vector<const Argument*>& bound = rows_of(op);
  Call call;
  auto value = stack.end() - std::ssize(bound);
  for (const Argument* row : bound) {
    if (row != nullptr) {
      row->set(call, *value);
    } else if (others != nullptr) {
      others->push_back(std::move(*value));
    }
    ++value;
  }
  torch::jit::drop(stack, bound.size());
  // Here, since any later check would fail in asking for its shape.
  TORCH_CHECK(!call.input.is_nested(),
              "torch_rnn: input must be a dense tensor, got a nested one. Pad it, and pass its lengths");
  return call;
}

void set_field(Call& call, std::string_view name, const c10::IValue& value) {
  const Argument* row = find_argument(name);
  TORCH_CHECK_TYPE(row != nullptr, "torch_rnn: there is no option '", name, "'");
  row->set(call, value);
}

Tensors call_operator(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  op.callBoxed(arguments);
  return arguments.back().toTensorVector();
}

Tensors call_operator(const c10::OperatorHandle& op, const Call& call) {
  const std::vector<const Argument*>& bound = rows_of(op);
  torch::jit::Stack arguments;
  arguments.reserve(bound.size());
  for (const Argument* row : bound) arguments.push_back(row->get(call));
  return call_operator(op, std::move(arguments));
}

c10::OperatorHandle find_operator(const char* name) { return c10::Dispatcher::singleton().findSchemaOrThrow(name, ""); }

}  // namespace torch_rnn
