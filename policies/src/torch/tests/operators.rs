//! The operators that a GPU's passes call, recorded on a CPU.

use super::{training::gradient_with, *};
use crate::torch::{
    binding::recorder::{Call, record},
    infer::{Generate, Job, SamplingParams},
};

/// They launch nothing themselves, though some call others that do.
const VIEWS: &str = "_to_copy _reshape_alias _unsafe_view alias as_strided chunk clone contiguous detach empty empty_like \
    empty_strided expand flatten full lift_fresh narrow permute reshape resize_ select slice split split_with_sizes \
    squeeze t to transpose unflatten expand_as unsqueeze view view_as zeros zeros_like";
/// On a GPU each of these is precompiled, and doesn't wait for the device. Read an operator's CUDA source before you add
/// it: `special_entr` is compiled at run time, and `item` and `nonzero` wait.
const ASYNCHRONOUS: &str = "_flash_attention_backward _flash_attention_forward _fused_rms_norm _fused_rms_norm_backward \
    add add_ addcmul_ addmm addmm_ argmax bmm cat clamp_max clamp_min constant_pad_nd copy_ cos cumsum div expm1 eye fill_ \
    flip gather gelu index_add_ index_copy_ index_select log logsumexp lt masked_fill max minimum mm mul mul_ neg repeat \
    rms_norm scatter_ searchsorted silu silu_backward sin softmax sub sum take topk xlogy zero_";

fn is_among(call: &Call, names: &str) -> bool {
    names.split_whitespace().any(|name| name == call.name.trim_start_matches("aten::"))
}

fn launches(calls: &[Call]) -> Vec<&Call> {
    calls.iter().flat_map(|call| if is_among(call, VIEWS) { launches(&call.within) } else { vec![call] }).collect()
}

fn unvetted(calls: &[Call]) -> Vec<&str> {
    let others = launches(calls).into_iter().filter(|call| !is_among(call, ASYNCHRONOUS));
    others.map(|call| &*call.name).collect()
}

/// What a CUDA graph would have fixed.
fn signature(calls: &[Call]) -> Vec<(&str, &str)> {
    launches(calls).into_iter().map(|call| (&*call.name, &*call.arguments)).collect()
}

/// From one layer's last call of an operator to the next layer's.
fn launches_in_a_layer<'a>(calls: &'a [Call], operator: &str) -> Vec<&'a str> {
    let names: Vec<&str> = launches(calls).into_iter().map(|call| &*call.name).collect();
    let marks: Vec<usize> = (0..names.len()).filter(|&n| names[n] == operator).collect();
    names[marks[marks.len() / 2 - 1]..marks[marks.len() - 1]].into()
}

fn subject(name: &str, has_adapters: bool) -> Subject {
    let lora = has_adapters.then(|| json!({ "rank": 4 }));
    let options = json!({ "device": "cpu", "kernels": "libtorch", "dtype": "bfloat16", "lora": lora });
    Subject::load(&fixture(name), options, None).unwrap()
}

/// The prefill, and then each decoding pass with its sampling. `planted` runs in each, and is given its number.
fn passes(subject: &Subject, planted: fn(i64)) -> Vec<Vec<Call>> {
    subject.with(move |engine| {
        let samplings = [json!({}), json!({ "top_k": 20, "top_p": 0.8 }), json!({ "temperature": 0 })];
        for (sampling, job_id) in samplings.into_iter().zip(0..) {
            let job = Generate {
                stop: &[],
                is_turn: false,
                prompt: (10..60 + job_id as u32).collect(),
                samples: 0..2,
                seed: job_id,
                max_tokens: 8,
                params: SamplingParams::from(Sampling::deserialize(sampling).unwrap()),
                end_tokens: Vec::new(),
                grammar: (job_id == 0).then(|| "start: /[a-z]{90}/".into()),
                is_for_training: true,
                top_logprobs: 0,
            };
            engine.scheduler.submit(job_id, Job::Generate(job));
        }
        let pass = |n| {
            record(|| {
                engine.step().unwrap();
                planted(n);
            })
        };
        (0..8).map(pass).collect()
    })
}

#[test]
fn decoding_repeats_its_operators_never_waits_and_keeps_to_its_budget() {
    // A mixture of experts waits for its routing, and so is not replayed.
    let dense = ARCHITECTURES.into_iter().filter(|name| !name.contains("moe"));
    for (name, (has_adapters, budget)) in dense.flat_map(|name| [(false, 22), (true, 28)].map(|case| (name, case))) {
        let passes = passes(&subject(name, has_adapters), |_| ());
        assert_eq!(passes.iter().flat_map(|pass| unvetted(pass)).collect::<Vec<_>>(), [""; 0], "{name}");
        // The first decoding pass also makes room in the cache.
        for pass in &passes[3..] {
            assert_eq!(signature(pass), signature(&passes[2]), "{name}");
        }
        let layer = launches_in_a_layer(&passes[2], "aten::_flash_attention_forward");
        println!("{name}, adapters {has_adapters}: {} launches a layer: {layer:?}", layer.len());
        // These have more norms or multipliers than Qwen3, which take a launch each.
        let has_more = has_adapters && ["olmo", "granite", "gemma"].iter().any(|family| name.starts_with(family));
        assert!((8..=budget + 2 * usize::from(has_more)).contains(&layer.len()), "{name}: {layer:?}");
    }
}

#[test]
fn training_never_waits_and_makes_no_weight_gradient_in_bf16() {
    for has_adapters in [false, true] {
        let subject = subject("qwen3", has_adapters);
        let update = Update::new(subject.rollout(), OPTIMISER);
        let calls = subject.with(move |engine| record(|| _ = gradient_with(engine, &update, true)));
        assert_eq!(unvetted(&calls), [""; 0]);
        let layer = launches_in_a_layer(&calls, "aten::_flash_attention_backward");
        println!("adapters {has_adapters}: {} launches back through a layer: {layer:?}", layer.len());
        // Each of a layer's four fused projections adds a product straight to its sum.
        assert_eq!(layer.iter().filter(|&&name| name == "aten::addmm").count(), 4);
    }
}

#[test]
fn the_recorder_catches_a_wait_a_compiled_operator_and_a_scalar_that_a_graph_would_freeze() {
    let subject = subject("qwen3", false);
    let waiting = passes(&subject, |_| _ = Tensor::from_slice(&[1.0]).double_value(&[0]));
    assert_eq!(unvetted(&waiting[3]), ["aten::item"]);
    let compiled = passes(&subject, |_| _ = Tensor::from_slice(&[1.0]).special_entr());
    assert_eq!(unvetted(&compiled[3]), ["aten::special_entr"]);
    let frozen = passes(&subject, |pass| _ = Tensor::from_slice(&[1.0]) * pass);
    assert!(unvetted(&frozen[3]).is_empty() && signature(&frozen[3]) != signature(&frozen[2]));
}
