//! Metrics as TensorBoard's events: protocol buffers, each framed as a TFRecord.

use prost::Message;

use crate::types::Metrics;

#[derive(Message)]
struct EventProto {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    /// Optional, so that a 0 is written too.
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

/// What a file of events begins with.
pub(crate) fn header(wall_time: f64) -> Vec<u8> {
    record(&EventProto { wall_time, file_version: Some("brain.EventProto:2".into()), ..EventProto::default() })
}

pub(crate) fn scalars(wall_time: f64, step: u64, metrics: &Metrics) -> Vec<u8> {
    let scalar = |(tag, value): (&str, f64)| Scalar { tag: tag.into(), simple_value: Some(value as f32) };
    let values = metrics.iter().filter(|(name, _)| *name != "step").map(scalar).collect();
    record(&EventProto { wall_time, step, file_version: None, summary: Some(Summary { values }) })
}

fn record(event: &EventProto) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let body = event.encode_to_vec();
    let length = (body.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &body, &checksum(&body)].concat()
}
