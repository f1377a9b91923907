// torch_rnn._C._testing: what tests may switch or ask inside the library. No ordinary call goes through here.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cpu/bfloat16.h"
#include "cpu/instruction_sets.h"
#include "cpu/int8_forms.h"
#include "cpu/partition.h"
#include "cpu/threads.h"
#include "cuda/library.h"
#include "ops/proof.h"
#include "ops/tuner.h"
#include "python/bindings.h"

namespace torch_rnn {
namespace {

namespace py = pybind11;

// Directions, groups, members.
using Counts = std::tuple<int, int, int>;

void force_partition(const std::optional<Counts>& counts) {
  cpu::forced_partition().reset();
  if (!counts) return;
  const auto [directions, groups, members] = *counts;
  if (std::min({directions, groups, members}) < 1) throw py::value_error("a partition's counts must be positive");
  cpu::forced_partition() = cpu::Partition{directions, groups, members};
}

// Until the next `force_partition`.
void force_stages(int stages) {
  if (stages < 1) throw py::value_error("stages must be positive");
  cpu::forced_partition() = cpu::Partition{.stages = stages};
}

cpu::Workload workload_of(int64_t directions, int64_t steps, int64_t rows, int64_t gates, int64_t inputs,
                          int64_t hidden, bool backward) {
  const int64_t lines = (hidden + cpu::kLine<float> - 1) / cpu::kLine<float>;
  return {directions, rows, steps * rows, steps, gates, lines, inputs, hidden, 1, backward};
}

Counts choose_partition(int threads, int64_t cache_bytes, int64_t directions, int64_t steps, int64_t rows,
                        int64_t gates, int64_t inputs, int64_t hidden, bool backward) {
  const cpu::Partition chosen = cpu::choose_partition(
      workload_of(directions, steps, rows, gates, inputs, hidden, backward), threads, cache_bytes);
  return {chosen.directions, chosen.groups, chosen.members};
}

// For an LSTM with as many inputs as units.
int choose_stages(int threads, int64_t cache_bytes, int layers, int64_t steps, int64_t rows, int64_t hidden,
                  bool backward) {
  return cpu::choose_stages(workload_of(1, steps, rows, 4, hidden, hidden, backward), layers, threads, cache_bytes);
}

// Empty if the layer does not fit.
py::dict choose_tiling(int processors, int shared_bytes, int64_t hidden, int64_t rows, int64_t directions, int gates,
                       int element_bytes, bool normalizes, bool backward) {
  using namespace py::literals;
  const cuda::TilingProblem problem{hidden, rows, directions, gates, element_bytes, normalizes, backward};
  const auto tiling = cuda::choose_tiling(problem, {processors, shared_bytes, true, true});
  if (!tiling) return {};
  return py::dict("units"_a = tiling->units, "members"_a = tiling->members, "rows"_a = tiling->rows,
                  "teams"_a = tiling->teams, "threads"_a = tiling->threads, "cooperative"_a = tiling->cooperative,
                  "shared_bytes"_a = tiling->shared_bytes, "passes"_a = cuda::count_passes(problem, *tiling));
}

}  // namespace

void bind_test_switches(py::module_ module) {
  module.def("runnable_instruction_sets", cpu::runnable_instruction_sets);
  module.def("activate_instruction_set", cpu::activate_instruction_set, py::arg("name"));
  module.def("runnable_int8_forms", cpu::runnable_int8_forms);
  module.def("force_int8_form", cpu::force_int8_form, py::arg("name"));
  module.def(
      "let_cpu_stand_in_for_gpu", [](bool value) { return cuda::cpu_stands_in().exchange(value); }, py::arg("value"));
  module.def("load_emulated_kernels", cuda::load_emulated_kernels, py::arg("path"));
  module.def("restart_tuner", restart_tuner, py::arg("clock"));
  module.def("restart_proofs", restart_proofs, py::arg("checks"));
  module.def("force_portable_pairs", cpu::force_portable_pairs, py::arg("forced"));
  module.def("multiplies_pairs", [] { return cpu::active_pair_kernels() != nullptr; });
  module.def("force_stages", force_stages, py::arg("stages"));
  module.def("choose_stages", choose_stages);
  module.def("choose_tiling", choose_tiling);
  module.def("pretend_crowding", cpu::pretend_crowding, py::arg("crowded"));
  module.def("force_partition", force_partition, py::arg("counts"));
  module.def("choose_partition", choose_partition, py::arg("threads"), py::arg("cache_bytes"), py::arg("directions"),
             py::arg("steps"), py::arg("rows"), py::arg("gates"), py::arg("inputs"), py::arg("hidden"),
             py::arg("backward"));
}

}  // namespace torch_rnn
