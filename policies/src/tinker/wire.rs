//! The messages that the Tinker API sends as protobuf, with only the fields that are used. Arrays are little-endian.

use std::collections::BTreeMap;

use prost::Message;

pub const PROTOBUF: &str = "application/x-protobuf";

#[derive(Message)]
pub struct ForwardBackwardRequest {
    #[prost(string, tag = "1")]
    pub model_id: String,
    #[prost(int32, tag = "2")]
    pub seq_id: i32,
    #[prost(message, repeated, tag = "3")]
    pub data: Vec<Datum>,
    #[prost(string, tag = "4")]
    pub loss_fn: String,
    #[prost(bool, tag = "6")]
    pub forward_only: bool,
}

#[derive(Message)]
pub struct Datum {
    #[prost(message, repeated, tag = "1")]
    pub model_input: Vec<Chunk>,
    #[prost(btree_map = "string, message", tag = "2")]
    pub loss_fn_inputs: BTreeMap<String, Tensor>,
}

#[derive(Message)]
pub struct Chunk {
    #[prost(message, required, tag = "1")]
    pub encoded_text: EncodedText,
}

#[derive(Message)]
pub struct EncodedText {
    #[prost(bytes, tag = "1")]
    pub tokens: Vec<u8>,
}

#[derive(Message, PartialEq)]
pub struct Tensor {
    #[prost(bytes, tag = "1")]
    pub dense: Vec<u8>,
    #[prost(int32, tag = "3")]
    pub dtype: i32,
    #[prost(int64, repeated, tag = "4")]
    pub shape: Vec<i64>,
}

#[derive(Message)]
pub struct ForwardBackwardOutput {
    #[prost(message, repeated, tag = "2")]
    pub loss_fn_outputs: Vec<ArrayRecord>,
    #[prost(btree_map = "string, double", tag = "3")]
    pub metrics: BTreeMap<String, f64>,
}

#[derive(Message)]
pub struct ArrayRecord {
    #[prost(btree_map = "string, message", tag = "2")]
    pub fields: BTreeMap<String, BatchedTensor>,
}

/// The arrays of several datums, one after another.
#[derive(Message, PartialEq)]
pub struct BatchedTensor {
    #[prost(bytes, tag = "1")]
    pub data: Vec<u8>,
    #[prost(int32, tag = "3")]
    pub dtype: i32,
}

#[derive(Message)]
pub struct SampleResponse {
    #[prost(message, repeated, tag = "1")]
    pub sequences: Vec<SampledSequence>,
    #[prost(bytes, tag = "2")]
    pub prompt_logprobs: Vec<u8>,
}

#[derive(Message)]
pub struct SampledSequence {
    /// The `stop_reason`, which is 0 for a stop and 1 for the length.
    #[prost(bool, tag = "1")]
    pub is_cut_off: bool,
    #[prost(bytes, tag = "2")]
    pub tokens: Vec<u8>,
    #[prost(bytes, tag = "3")]
    pub logprobs: Vec<u8>,
}

impl Tensor {
    pub const FLOAT32: i32 = 1;
    const INT64: i32 = 2;

    pub fn floats(values: impl ExactSizeIterator<Item = f32>) -> Self {
        Self {
            shape: vec![values.len() as i64],
            dense: values.flat_map(f32::to_le_bytes).collect(),
            dtype: Self::FLOAT32,
        }
    }
}

impl Datum {
    /// Each id but the first is the target of those before it.
    pub fn new<const N: usize>(ids: &[u32], inputs: [(&str, Tensor); N]) -> Self {
        let tokens = ids[..ids.len() - 1].iter().flat_map(|id| id.to_le_bytes()).collect();
        let dense = ids[1..].iter().flat_map(|&id| i64::from(id).to_le_bytes()).collect();
        let targets = ("target_tokens", Tensor { dense, dtype: Tensor::INT64, shape: vec![ids.len() as i64 - 1] });
        let loss_fn_inputs = inputs.into_iter().chain([targets]).map(|(name, tensor)| (name.into(), tensor)).collect();
        Self { model_input: vec![Chunk { encoded_text: EncodedText { tokens } }], loss_fn_inputs }
    }
}

pub fn unpack<T, const N: usize>(bytes: &[u8], from_le_bytes: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(from_le_bytes).collect()
}
