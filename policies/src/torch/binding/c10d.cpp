// The calls into c10d that tch lacks. What they make lasts as long as the process.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "binding.h"

using c10::intrusive_ptr;
using std::chrono::milliseconds;

// The two backends' headers need Gloo's and CUDA's, which the torch wheel lacks. So their constructors are declared
// here, and are given more room than their objects take. All else goes through the base class, whose header is whole.

namespace gloo::transport {
class Device;
}

namespace c10d {
struct ProcessGroupGloo : Backend {
  struct Options : Backend::Options {
    explicit Options(milliseconds timeout);
    static intrusive_ptr<Options> create_default(milliseconds timeout);
    std::vector<std::shared_ptr<gloo::transport::Device>> devices;
    int threads;
  };
  static std::shared_ptr<gloo::transport::Device> createDeviceForHostname(const std::string& host, bool lazy);
  ProcessGroupGloo(const intrusive_ptr<Store>& store, int rank, int size, intrusive_ptr<Options> options);
  // Declared, so that no second table of virtual functions is made here.
  ~ProcessGroupGloo() override;
  char room[ROOM];
};
}  // namespace c10d

namespace {

constexpr auto NCCL_OPTIONS = "_ZN4c10d16ProcessGroupNCCL7OptionsC1Eb";
constexpr auto NCCL_GROUP =
    "_ZN4c10d16ProcessGroupNCCLC1EN3c1013intrusive_ptrINS_5StoreENS1_6detail34intrusi"
    "ve_target_default_null_typeIS3_EEEEiiNS2_INS0_7OptionsENS5_IS8_EEEE";

template <typename T, typename... Arguments>
intrusive_ptr<T> construct(const char* symbol, Arguments... arguments) {
  void* room = operator new(ROOM);
  call_in_cuda(symbol, room, arguments...);
  auto made = intrusive_ptr<T>::unsafe_steal_from_new(static_cast<T*>(room));
  // Its destructor would free it as if it had its true size.
  return intrusive_ptr<T>::reclaim_copy(made.release());
}

intrusive_ptr<c10d::Store> within(const char* prefix, c10d::Store* store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, intrusive_ptr<c10d::Store>::reclaim_copy(store));
}

}  // namespace

extern "C" {

// It is also the server, if `listener` is a socket and not -1.
const char* rubrium_store(const char* host, uint16_t port, int listener, int64_t timeout, c10d::Store** made) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.timeout = milliseconds(timeout);
    options.waitWorkers = false;
    options.isServer = listener >= 0;
    options.masterListenFd = options.isServer ? std::optional(listener) : std::nullopt;
    *made = c10::make_intrusive<c10d::TCPStore>(host, options).release();
  });
}

const char* rubrium_store_add(c10d::Store* store, const char* key, int64_t amount, int64_t* sum) {
  return guarded([&] { *sum = store->add(key, amount); });
}

// With no `address`, c10d chooses where to listen.
const char* rubrium_gloo(c10d::Store* store, const char* prefix, int rank, int size, const char* address,
                         int64_t timeout, c10d::Backend** made) {
  return guarded([&] {
    using Gloo = c10d::ProcessGroupGloo;
    auto options = address ? c10::make_intrusive<Gloo::Options>(milliseconds(timeout))
                           : Gloo::Options::create_default(milliseconds(timeout));
    if (address) options->devices.push_back(Gloo::createDeviceForHostname(address, false));
    *made = c10::make_intrusive<Gloo>(within(prefix, store), rank, size, options).release();
  });
}

const char* rubrium_nccl(c10d::Store* store, const char* prefix, int rank, int size, int64_t timeout,
                         c10d::Backend** made) {
  return guarded([&] {
    auto options = construct<c10d::Backend::Options>(NCCL_OPTIONS, false);
    options->timeout = milliseconds(timeout);
    *made = construct<c10d::Backend>(NCCL_GROUP, within(prefix, store), rank, size, options).get();
  });
}

const char* rubrium_all_to_all(c10d::Backend* backend, const at::Tensor* output, const int64_t* output_counts,
                               const at::Tensor* input, const int64_t* input_counts) {
  return guarded([&] {
    at::Tensor to = *output, from = *input;
    std::vector<int64_t> received(output_counts, output_counts + backend->getSize());
    std::vector<int64_t> sent(input_counts, input_counts + backend->getSize());
    backend->alltoall_base(to, from, received, sent)->wait();
  });
}
}
