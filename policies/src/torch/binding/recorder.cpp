// Tells of each operator that this thread calls. Only the tests link it.

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <sstream>

namespace {

// libtorch's callbacks are plain functions, and capture nothing.
thread_local void (*entered)(const char* name, const char* arguments);
thread_local void (*left)();

void describe(std::ostream& out, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    out << tensor.scalar_type() << tensor.sizes();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) out << *static_cast<const uint64_t*>(tensor.const_data_ptr());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) describe(out, item);
  } else if (!value.isTensor()) {
    out << value;
  }
  out << ' ';
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  std::ostringstream arguments;
  for (const auto& value : call.inputs()) describe(arguments, value);
  entered(call.name(), arguments.str().c_str());
  return nullptr;
}

void leave(const at::RecordFunction&, at::ObserverContext*) { left(); }

}  // namespace

extern "C" {

uint64_t rubrium_record(decltype(entered) on_entering, decltype(left) on_leaving) {
  entered = on_entering;
  left = on_leaving;
  return at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).needsInputs(true));
}

void rubrium_stop_recording(uint64_t recording) { at::removeCallback(recording); }
}
