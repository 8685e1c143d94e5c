// The calls into c10d that tch lacks. Stores and backends last as long as the process.

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "binding.h"

using c10::intrusive_ptr;
using std::chrono::milliseconds;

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

const char* rubrium_store_within(c10d::Store* store, const char* prefix, c10d::Store** made) {
  return guarded([&] {
    *made = c10::make_intrusive<c10d::PrefixStore>(prefix, intrusive_ptr<c10d::Store>::reclaim_copy(store)).release();
  });
}

const char* rubrium_store_add(c10d::Store* store, const char* key, int64_t amount, int64_t* sum) {
  return guarded([&] { *sum = store->add(key, amount); });
}

// With no `address`, c10d chooses where to listen.
const char* rubrium_gloo(c10d::Store* store, int rank, int size, const char* address, int64_t timeout,
                         c10d::Backend** made) {
  return guarded([&] {
    using Gloo = c10d::ProcessGroupGloo;
    auto options = address ? Gloo::Options::create(milliseconds(timeout))
                           : Gloo::Options::create_default(milliseconds(timeout));
    if (address) options->devices.push_back(Gloo::createDeviceForHostname(address));
    *made = c10::make_intrusive<Gloo>(intrusive_ptr<c10d::Store>::reclaim_copy(store), rank, size, options).release();
  });
}

const char* rubrium_all_to_all(c10d::Backend* backend, const at::Tensor* output, const int64_t* output_counts,
                               const at::Tensor* input, const int64_t* input_counts, c10d::Work** made) {
  return guarded([&] {
    at::Tensor to = *output, from = *input;
    std::vector<int64_t> received(output_counts, output_counts + backend->getSize());
    std::vector<int64_t> sent(input_counts, input_counts + backend->getSize());
    *made = backend->alltoall_base(to, from, received, sent).release();
  });
}

// It takes the work over, and frees it.
const char* rubrium_wait(c10d::Work* work) {
  return guarded([&] { intrusive_ptr<c10d::Work>::reclaim(work)->wait(); });
}
}
