// What tracing a cell in the caller's thread needs and Python cannot give: torch's thread-local state set aside, and a
// hook into the interpreter that tells this thread's writes from those of others.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ThreadLocalState.h>

#include <optional>
#include <thread>
#include <unordered_map>
#include <utility>

#include "python/bindings.h"
#include "python/views.h"

namespace torch_rnn {
namespace {

namespace py = pybind11;

// A context in which torch is as in a new thread: no modes, hooks, transforms, autocast or profiler.
class PlainTorch {
 public:
  void enter() { guard_.emplace(state_of_new_thread()); }
  void exit(const py::args& /*error*/) { guard_.reset(); }

  static const at::ThreadLocalState& state_of_new_thread() {
    static const at::ThreadLocalState* const state = [] {
      const at::ThreadLocalState* found = nullptr;
      std::thread([&] { found = new at::ThreadLocalState; }).join();
      return found;
    }();
    return *state;
  }

 private:
  std::optional<at::ThreadLocalStateGuard> guard_;
};

// From `start` to `stop` it takes the place of the thread's profile and trace functions. As a context it pauses them,
// and torch's function modes too.
//
// on_event(frame, event, callee) gets "call", "return", "c_call", "c_return" and, from frames that ask for it,
// "opcode". It may return views. Those are read last of all, and again first of all at the next event, and each that
// differs is given to on_write(view, before, after). No Python runs between the readings but the instruction itself, so
// no other thread can. Or it returns False, and then gets no more events from that code.
class Hook {
 public:
  void start(py::object on_event, py::object on_write, bool wants_opcodes) {
    on_event_ = std::move(on_event);
    on_write_ = std::move(on_write);
    const PyThreadState* const thread = PyThreadState_Get();
    profiler_ = {thread->c_profilefunc, py::reinterpret_borrow<py::object>(thread->c_profileobj)};
    tracer_ = {thread->c_tracefunc, py::reinterpret_borrow<py::object>(thread->c_traceobj)};
    // Python 3.12 sends no events for instructions unless some frame has asked before. And it crashes if a frame runs
    // an instruction while it asks, and only another thread has a trace function.
    const py::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (const bool asks : {wants_opcodes, false}) frame.attr("f_trace_opcodes") = asks;
    const py::capsule self(this);
    PyEval_SetProfile(receive<true>, self.ptr());
    wants_opcodes ? PyEval_SetTrace(receive<false>, self.ptr()) : PyEval_SetTrace(nullptr, nullptr);
  }

  // It lets go of Python's objects, since the garbage collector cannot see them here.
  void stop() {
    PyEval_SetProfile(profiler_.function, profiler_.object.ptr());
    PyEval_SetTrace(tracer_.function, tracer_.object.ptr());
    on_event_ = on_write_ = profiler_.object = tracer_.object = py::object();
    readings_.clear();
    quiet_.clear();
  }

  void pause() {
    pauses_.push_back(at::impl::PythonTorchFunctionTLS::get_disabled_state());
    at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
#if PY_VERSION_HEX >= 0x030B0000
    PyThreadState_EnterTracing(PyThreadState_Get());  // the interpreter then runs at its full speed
#endif
  }

  void resume(const py::args& /*error*/) {
#if PY_VERSION_HEX >= 0x030B0000
    PyThreadState_LeaveTracing(PyThreadState_Get());
#endif
    at::impl::PythonTorchFunctionTLS::set_disabled_state(pauses_.back());
    pauses_.pop_back();
  }

  bool is_paused() const { return !on_event_ || !pauses_.empty(); }

 private:
  struct Installed {
    Py_tracefunc function = nullptr;
    py::object object;
  };

  struct Reading {
    py::object view;
    py::list before, after;
  };

  static const char* name_of(int event) {
    switch (event) {
      case PyTrace_CALL: return "call";
      case PyTrace_RETURN: return "return";
      case PyTrace_C_CALL: return "c_call";
      default: return "c_return";
    }
  }

  template <bool kIsProfiler>
  static int receive(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) {
    Hook& hook = *static_cast<Hook*>(PyCapsule_GetPointer(capsule, nullptr));
    if (hook.is_paused()) return 0;
    const char* const name = kIsProfiler ? name_of(event) : event == PyTrace_OPCODE ? "opcode" : nullptr;
    try {
      hook.report_writes();
      const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      const bool is_quiet = hook.quiet_.contains(code.ptr());
      if (name != nullptr && !is_quiet) hook.report(frame, code, name, event == PyTrace_C_CALL ? argument : Py_None);
    } catch (py::error_already_set& error) {
      error.restore();
      return -1;
    }
    return 0;
  }

  void report(PyFrameObject* frame, const py::object& code, const char* event, py::handle callee) {
    const py::object views = on_event_(py::handle(reinterpret_cast<PyObject*>(frame)), event, callee);
    if (views.ptr() == Py_False) quiet_.emplace(code.ptr(), code);
    if (views.is_none() || views.ptr() == Py_False) return;
    for (const py::handle view : views)
      readings_.push_back({py::reinterpret_borrow<py::object>(view), entries_of(view), py::list()});
  }

  void report_writes() {
    std::vector<Reading> readings = std::exchange(readings_, {});
    for (Reading& each : readings) each.after = entries_of(each.view);
    for (const auto& [view, before, after] : readings) {
      bool is_same = before.size() == after.size();
      for (size_t place = 0; is_same && place < before.size(); ++place)
        is_same = is_same_entry(after[place].ptr(), before[place].ptr());
      if (!is_same) on_write_(view, before, after);
    }
  }

  py::object on_event_, on_write_;
  std::vector<at::impl::TorchFunctionDisabledState> pauses_;
  Installed profiler_, tracer_;
  std::vector<Reading> readings_;
  std::unordered_map<PyObject*, py::object> quiet_;  // code, kept alive
};

}  // namespace

void bind_watching(py::module_& module) {
  PlainTorch::state_of_new_thread();  // now, so that no trace starts a thread
  py::class_<PlainTorch>(module, "PlainTorch")
      .def(py::init())
      .def("__enter__", &PlainTorch::enter)
      .def("__exit__", &PlainTorch::exit);
  py::class_<Hook>(module, "Hook")
      .def(py::init())
      .def("start", &Hook::start)
      .def("stop", &Hook::stop)
      .def("__enter__", &Hook::pause)
      .def("__exit__", &Hook::resume)
      .def_property_readonly("is_paused", &Hook::is_paused);
}

}  // namespace torch_rnn
