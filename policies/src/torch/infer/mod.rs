//! Inference: continuous batching over a paged KV cache, with prefix caching, and CUDA graphs for decoding.

mod cuda_graph;
mod forward_batch;
mod job;
mod kv_cache;
mod model_runner;
mod pages;
mod prefix_cache;
mod sampler;
mod scheduler;
mod sequence;

pub use self::{
    job::{Generate, Job, JobId, JobOutput},
    sampler::SamplingParams,
    scheduler::{MAX_SEQUENCES, Scheduler},
};
