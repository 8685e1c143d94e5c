// Gives an operator a kernel for the CPU that is written in Rust, and calls those that only the dispatcher knows.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "binding.h"

namespace {

// With neither a tensor nor a number, the number is NaN.
struct Argument {
  const char* name;
  const at::Tensor* tensor;
  double number;
};

// It points the first of `results` at tensors that last until its next call, and returns null or what went wrong.
using Call = const char* (*)(const void* kernel, const Argument* arguments, size_t count, const at::Tensor** results);

struct Kernel final : c10::OperatorKernel {
  Call call;
  const void* kernel;

  Kernel(Call call, const void* kernel) : call(call), kernel(kernel) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    auto given = torch::jit::pop(*stack, schema.arguments().size());
    std::vector<Argument> arguments;
    for (size_t n = 0; n < given.size(); n++) {
      bool is_tensor = given[n].isTensor() && given[n].toTensor().defined();
      arguments.push_back({schema.arguments()[n].name().c_str(), is_tensor ? &given[n].toTensor() : nullptr,
                           given[n].isScalar() ? given[n].toScalar().toDouble() : NAN});
    }
    std::vector<const at::Tensor*> results(schema.returns().size());
    const char* failure = call(kernel, arguments.data(), arguments.size(), results.data());
    TORCH_CHECK(!failure, schema.name(), ": ", failure);
    for (size_t n = 0; n < results.size(); n++) {
      bool is_tensor = schema.returns()[n].type()->kind() == c10::TypeKind::TensorType;
      stack->push_back(is_tensor ? c10::IValue(results[n] ? *results[n] : at::Tensor()) : c10::IValue(0));
    }
  }
};

at::Tensor* call_operator(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return new at::Tensor(stack[0].toTensor());
}

}  // namespace

extern "C" const char* rubrium_qlinear_prepack(const at::Tensor* weight, at::Tensor** made) {
  return guarded([&] { *made = call_operator("onednn::qlinear_prepack", {*weight, std::nullopt}); });
}

// `tensors` are the input, the packed weight, and the weight's scales and zero points.
extern "C" const char* rubrium_qlinear(const at::Tensor* const* tensors, int64_t zero_point, at::Tensor** made) {
  return guarded([&] {
    *made = call_operator("onednn::qlinear_pointwise",
                          {*tensors[0], 1.0, zero_point, *tensors[1], *tensors[2], *tensors[3], std::nullopt, 1.0, 0,
                           at::kFloat, "none", c10::List<std::optional<at::Scalar>>(), ""});
  });
}

extern "C" const char* rubrium_implement(const char* name, Call call, const void* kernel) {
  return guarded([&] {
    auto library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
    library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(call, kernel)));
  });
}
