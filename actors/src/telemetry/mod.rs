//! What a run tells of itself: OpenTelemetry spans, timings and TensorBoard events.

pub(crate) mod spans;
pub(crate) mod tensorboard;
pub(crate) mod timing;
