// The operators, the choice of allocator and the calls on any accelerator that tch lacks.

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/headeronly/version.h>

#include "binding.h"

using at::Tensor;

namespace {

struct GivenAllocator final : c10::Allocator {
  void* (*take)(size_t);
  c10::DeleterFnPtr give_back;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = take(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "the CPU is out of memory: it can't allocate ", bytes, " bytes");
    return {data, data, give_back, c10::DeviceType::CPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

const char* rubrium_libtorch_version() { return TORCH_VERSION; }

const char* rubrium_allocate_with(void* (*take)(size_t), c10::DeleterFnPtr give_back) {
  return guarded([&] {
    auto allocator = new GivenAllocator;
    allocator->take = take;
    allocator->give_back = give_back;
    c10::SetCPUAllocator(allocator);
  });
}

// `tensors` are the weights, their gradient, both moments, the count of steps and what the gradient is divided by.
const char* rubrium_adamw(const Tensor* const* tensors, double rate, double beta1, double beta2, double decay,
                          double epsilon) {
  return guarded([&] {
    at::_fused_adamw_({*tensors[0]}, {*tensors[1]}, {*tensors[2]}, {*tensors[3]}, {}, {*tensors[4]}, rate, beta1, beta2,
                      decay, epsilon, false, false, *tensors[5]);
  });
}

// `tensors` are the queries, keys and values, the starts of the queries and of the keys, and the keys' counts or null.
const char* rubrium_flash(const Tensor* const* tensors, int64_t max_seqlen_q, int64_t max_seqlen_k, bool is_causal,
                          Tensor** made) {
  return guarded([&] {
    auto counts = tensors[5] ? std::optional(*tensors[5]) : std::nullopt;
    auto results =
        at::_flash_attention_forward(*tensors[0], *tensors[1], *tensors[2], *tensors[3], *tensors[4], max_seqlen_q,
                                     max_seqlen_k, 0.0, is_causal, false, std::nullopt, std::nullopt, std::nullopt, counts);
    made[0] = new Tensor(std::get<0>(results));
    made[1] = new Tensor(std::get<1>(results));
  });
}

// It takes what `rubrium_flash` does, with a batch of one in front. The mask numbered 2 is flash attention's causal one.
const char* rubrium_efficient(const Tensor* const* tensors, int64_t max_seqlen_q, int64_t max_seqlen_k, bool is_causal,
                              Tensor** made) {
  return guarded([&] {
    auto counts = tensors[5] ? std::optional(*tensors[5]) : std::nullopt;
    auto results =
        at::_efficient_attention_forward(*tensors[0], *tensors[1], *tensors[2], std::nullopt, *tensors[3], *tensors[4],
                                         max_seqlen_q, max_seqlen_k, 0.0, is_causal ? 2 : 0, true, std::nullopt, counts);
    made[0] = new Tensor(std::get<0>(results));
    made[1] = new Tensor(std::get<1>(results));
  });
}

// `tensors` are the output's gradient, the input, its inverse RMS and the weight.
const char* rubrium_rms_norm_backward(const Tensor* const* tensors, bool with_weight, Tensor** made) {
  return guarded([&] {
    auto [input, weight] = at::_fused_rms_norm_backward(*tensors[0], *tensors[1], tensors[3]->sizes(), *tensors[2],
                                                        *tensors[3], {true, with_weight});
    made[0] = new Tensor(input);
    made[1] = new Tensor(weight);
  });
}

const char* rubrium_free_memory(int8_t gpu, size_t* bytes) {
  return guarded([&] { *bytes = at::accelerator::getMemoryInfo(gpu).first; });
}

const char* rubrium_empty_cache() {
  return guarded([&] { at::accelerator::emptyCache(); });
}

const char* rubrium_own_stream(int8_t gpu) {
  return guarded([&] {
    c10::impl::VirtualGuardImpl cuda(c10::DeviceType::CUDA);
    c10::Device device(c10::DeviceType::CUDA, gpu);
    cuda.setDevice(device);
    cuda.exchangeStream(cuda.getStreamFromGlobalPool(device));
  });
}
}
