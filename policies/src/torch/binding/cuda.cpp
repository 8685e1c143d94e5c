// The calls into libtorch's CUDA libraries that tch lacks. This is a shared library of its own, which is loaded only
// where there is a GPU, so that the program starts quickly and runs beside a libtorch that has no CUDA.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "binding.h"

using at::cuda::CUDAGraph;

#pragma GCC visibility push(default)
extern "C" {

// It throws the reason, where `device_count` would give 0.
const char* rubrium_count_gpus(int* count) {
  return guarded([&] { *count = c10::cuda::device_count_ensure_non_zero(); });
}

const char* rubrium_versions(int* cuda, int* nccl) {
  return guarded([&] {
    *cuda = CUDART_VERSION;
    TORCH_CHECK(ncclGetVersion(nccl) == ncclSuccess, "NCCL gives no version");
  });
}

// Other threads, such as other devices' and NCCL's, go on meanwhile.
const char* rubrium_graph_begin(CUDAGraph** made) {
  return guarded([&] {
    auto graph = std::make_unique<CUDAGraph>();
    graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    *made = graph.release();
  });
}

const char* rubrium_graph_end(CUDAGraph* graph) {
  return guarded([&] { graph->capture_end(); });
}

const char* rubrium_graph_replay(CUDAGraph* graph) {
  return guarded([&] { graph->replay(); });
}

const char* rubrium_graph_drop(CUDAGraph* graph) {
  return guarded([&] { delete graph; });
}

const char* rubrium_nccl(c10d::Store* store, int rank, int size, int64_t timeout, c10d::Backend** made) {
  return guarded([&] {
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = std::chrono::milliseconds(timeout);
    auto shared = c10::intrusive_ptr<c10d::Store>::reclaim_copy(store);
    *made = c10::make_intrusive<c10d::ProcessGroupNCCL>(shared, rank, size, options).release();
  });
}
}
#pragma GCC visibility pop
