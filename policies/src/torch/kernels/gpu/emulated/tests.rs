//! Faults that a GPU would refuse or would compute wrongly in silence.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rubrium_actors::Failure;
use tch::{Device, Kind, Tensor};

use crate::torch::{
    binding::operators::{AttentionKernel, attention},
    kernels::gpu::varlen::Varlen,
};

fn qkv(kind: Kind, head_dim: i64) -> [Tensor; 3] {
    super::install();
    [4, 2, 2].map(|heads| Tensor::ones([10, heads, head_dim], (kind, Device::Cpu)))
}

fn varlen() -> Varlen {
    let cu_seqlens = [(); 2].map(|()| Tensor::from_slice(&[0_i32, 3, 9]));
    Varlen { cu_seqlens, seqused_k: None, max_seqlen: [6, 6], is_causal: true }
}

#[track_caller]
fn assert_refused<T>(expected: &str, call: impl FnOnce() -> T) {
    let message = Failure::from_panic(catch_unwind(AssertUnwindSafe(call)).err().expect("no refusal")).into_error();
    assert!(message.to_string().contains(expected), "{message}");
}

#[test]
fn a_sound_call_passes_and_leaves_rows_of_no_sequence_unwritten() {
    for kind in [Kind::BFloat16, Kind::Float] {
        let [output, _] = varlen().attend(qkv(kind, 8).each_ref());
        let firsts: Vec<f32> = output.select(2, 0).select(1, 0).try_into().unwrap();
        assert!(firsts[..9].iter().all(|value| (value - 1.0).abs() < 1e-6) && firsts[9].is_nan());
    }
}

#[test]
fn each_planted_fault_is_refused() {
    let sound = qkv(Kind::BFloat16, 8);
    let attend = |varlen: Varlen| varlen.attend(sound.each_ref());
    let wide = varlen().cu_seqlens.map(|cu_seqlens| cu_seqlens.to_kind(Kind::Int64));
    assert_refused("32 bits", || attend(Varlen { cu_seqlens: wide, ..varlen() }));
    assert_refused("longer than `max_q`", || attend(Varlen { max_seqlen: [5, 6], ..varlen() }));
    assert_refused("out of bounds", || attend(Varlen { seqused_k: Some(Tensor::from_slice(&[3_i32, 8])), ..varlen() }));
    assert_refused("multiple of 8", || varlen().attend(qkv(Kind::BFloat16, 12).each_ref()));
    let shifted = qkv(Kind::BFloat16, 16).map(|all| all.narrow(2, 1, 8));
    assert_refused("aligned", || varlen().attend(shifted.each_ref()));

    let (exact, lone) = (qkv(Kind::Float, 8), [(); 2].map(|()| Tensor::from_slice(&[0_i32, 1])));
    let raw = |kernel, qkv: [&Tensor; 3]| attention(kernel, qkv, &lone, None, [1, 1], false);
    assert_refused("16-bit", || raw(AttentionKernel::Flash, exact.each_ref()));
    assert_refused("regroup", || raw(AttentionKernel::Flash, sound.each_ref()));
    assert_refused("as many heads", || {
        raw(AttentionKernel::MemoryEfficient, exact.map(|all| all.unsqueeze(0)).each_ref())
    });

    let [output, lse] = attend(varlen());
    let by_rows = lse.tr().contiguous().tr();
    assert_refused("contiguous", || varlen().backward(sound.each_ref(), [&output, &by_rows], &output));
}
