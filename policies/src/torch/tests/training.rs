use std::collections::HashSet;

use super::*;
use crate::torch::{model::ActivationCache, train::RolloutState};

fn gradient(subject: &Subject, groups: &[Group], pass_tokens: usize, head_tokens: usize) -> (Tensor, Metrics) {
    gradient_of(subject, Update::new(groups.into(), OPTIMISER), true, pass_tokens, head_tokens)
}

/// The gradient and the metrics of an update, which is not applied. It makes a forward pass of its own.
pub fn gradient_of(
    subject: &Subject,
    update: Update,
    is_on_policy: bool,
    pass_tokens: usize,
    head_tokens: usize,
) -> (Tensor, Metrics) {
    subject.with(|engine| engine.scheduler.activation_cache.clear());
    gradient_with_cached_activations(subject, update, is_on_policy, [pass_tokens, head_tokens])
}

fn gradient_with_cached_activations(
    subject: &Subject,
    update: Update,
    is_on_policy: bool,
    sizes: [usize; 2],
) -> (Tensor, Metrics) {
    let [pass_tokens, head_tokens] = sizes;
    subject.with(move |engine| {
        let limits = &mut engine.trainer.as_mut().unwrap().limits;
        (limits.pass_tokens, limits.group_tokens) = (pass_tokens, pass_tokens);
        limits.head_logits = head_tokens * engine.model.config.vocab_size as usize;
        gradient_with(engine, &update, is_on_policy)
    })
}

pub fn gradient_with(engine: &mut Engine, update: &Update, is_on_policy: bool) -> (Tensor, Metrics) {
    let Engine { model, trainer: Some(trainer), grammars, scheduler, .. } = engine else { panic!("it is frozen") };
    let metrics = trainer
        .accumulate(
            &mut RolloutState { model, grammars, activation_cache: &scheduler.activation_cache, is_on_policy },
            update,
        )
        .unwrap();
    let gradient = flatten(&trainer.optimiser.gradients);
    trainer.optimiser.gradients.iter_mut().for_each(|gradient| _ = gradient.zero_());
    (gradient, metrics)
}

pub fn reference_gradient(subject: &Subject, groups: &[Group]) -> (Tensor, f64) {
    let expected: Json = ask(
        "gradients",
        json!({ "model": subject.weights, "samples": subject.describe(groups), "clip": OPTIMISER.clip }),
    );
    (subject.read_like_masters(expected["path"].as_str().unwrap()), expected["loss"].as_f64().unwrap())
}

fn reference_training(subject: &Subject, groups: &[Group], settings: Optimiser, steps: usize) -> Tensor {
    let Optimiser { learning_rate, betas, epsilon, weight_decay, max_grad_norm, clip } = settings;
    let arguments = json!({
        "model": subject.weights, "samples": subject.describe(groups), "clip": clip, "steps": steps,
        "max_grad_norm": max_grad_norm, "weight_decay": weight_decay,
        "lr": learning_rate, "betas": betas, "eps": epsilon,
    });
    subject.read_like_masters(&ask::<String>("train", arguments))
}

pub fn relative_error(found: &Tensor, expected: &Tensor) -> f64 {
    ((found - expected).norm() / expected.norm()).double_value(&[])
}

pub fn edited(groups: &[Group], edit: impl Fn(&mut Tokens, &mut f64)) -> Vec<Group> {
    let sample = |(ids, advantage): &(Arc<Tokens>, f64)| {
        let (mut ids, mut advantage) = (Tokens::clone(ids), *advantage);
        edit(&mut ids, &mut advantage);
        (Arc::new(ids), advantage)
    };
    groups.iter().map(|group| group.iter().map(sample).collect()).collect()
}

#[test]
fn loss_and_gradients_with_shared_prefixes_match_a_plain_computation() {
    for (name, subject) in Subject::each() {
        // As if sampled by older weights, so that ratios fall inside the clip range and on both sides of it.
        let groups = edited(&subject.rollout(), |ids, _| {
            ids.log_probs
                .iter_mut()
                .zip([0.0, 0.4, -0.1, -0.4, 0.1].iter().cycle())
                .for_each(|(old, shift)| *old += shift);
        });
        let (expected, expected_loss) = reference_gradient(&subject, &groups);
        let (found, metrics) = gradient(&subject, &groups, 4096, 17);
        println!("{name}: the gradient's relative error is {:.1e}", relative_error(&found, &expected));
        assert!((metrics.get("loss").unwrap() - expected_loss).abs() < 1e-5, "{name}");
        assert!(relative_error(&found, &expected) < 1e-4 && largest_difference(&found, &expected) < 1e-5, "{name}");
        assert!((0.1..0.3).contains(&metrics.get("clip_share").unwrap()));
    }
}

#[test]
fn the_activations_that_sampling_left_give_the_gradient_of_a_plain_computation() {
    for (name, has_logits) in ARCHITECTURES.into_iter().zip([true, false].into_iter().cycle()) {
        let subject = Subject::new(name);
        subject.with(move |engine| engine.scheduler.activation_cache = ActivationCache::new(4000, has_logits));
        let groups = subject.rollout();
        let (expected, _) = reference_gradient(&subject, &groups);
        for pass_tokens in [4096, 1] {
            let (found, metrics) = gradient_with_cached_activations(
                &subject,
                Update::new(groups.clone(), OPTIMISER),
                true,
                [pass_tokens, 17],
            );
            assert_eq!(metrics.get("reused_tokens"), metrics.get("computed_tokens"));
            assert!(relative_error(&found, &expected) < 1e-4, "{name}");
        }
    }
}

#[test]
fn activations_are_reused_only_for_the_weights_and_the_step_that_made_them() {
    let subject = Subject::new("qwen3");
    subject.with(|engine| engine.scheduler.activation_cache = ActivationCache::new(1000, true));
    let reused = |groups: &[Group]| subject.learn(groups, OPTIMISER).get("reused_tokens").unwrap();
    let groups = subject.rollout();
    subject.wait(subject.policy.forget()).unwrap();
    assert!(reused(&groups) > 0.0);
    assert_eq!(reused(&groups), 0.0);

    let later = subject.rollout();
    let (found, _) =
        gradient_with_cached_activations(&subject, Update::new(later.clone(), OPTIMISER), true, [4096, 17]);
    assert!(relative_error(&found, &gradient(&subject, &later, 4096, 17).0) < 1e-5);

    let earlier = subject.rollout();
    subject.wait(subject.policy.forget()).unwrap();
    subject.sample(&[("Another step.", draw(1, json!({ "max_tokens": 2 })))]);
    assert_eq!(reused(&earlier), 0.0);
    assert_eq!(reused(&edited(&subject.rollout(), |ids, _| ids.prompt = ids.prompt[1..].into())), 0.0);

    // With room for the prompts, but not for all the outputs.
    let prompts: usize = earlier.iter().map(|group| group[0].0.prompt.len()).sum();
    subject.with(move |engine| engine.scheduler.activation_cache = ActivationCache::new(prompts + 20, true));
    assert_eq!(reused(&subject.rollout()), 0.0);
}

#[test]
fn recomputing_all_layers_or_some_leaves_the_gradient_as_it_was() {
    let groups = Subject::new("qwen3").rollout();
    for (dtype, kernels) in
        ["float32", "bfloat16"].into_iter().flat_map(|dtype| KERNELS.map(|kernels| (dtype, kernels)))
    {
        let subject = Subject::load(&fixture("qwen3"), json!({ "dtype": dtype, "kernels": kernels }), None).unwrap();
        let found = [2, 1, 0].map(|kept| {
            subject.with(move |engine| engine.trainer.as_mut().unwrap().limits.kept_layers = Some(kept));
            gradient(&subject, &groups, 150, 17).0
        });
        assert!(found[0].norm().double_value(&[]) > 0.0 && found.iter().all(|other| other.equal(&found[0])), "{dtype}");
    }
}

#[test]
fn the_backward_pass_computes_each_shared_prefix_once() {
    let subject = Subject::new("qwen3");
    let groups = subject.rollout();
    let trained = groups.iter().flatten().filter(|(_, advantage)| *advantage != 0.0);
    let sequences: Vec<Vec<u32>> = trained.map(|(ids, _)| [&ids.prompt, &ids.output[..]].concat()).collect();
    let prefixes: HashSet<&[u32]> =
        sequences.iter().flat_map(|all| (1..all.len()).map(|length| &all[..length])).collect();
    assert_eq!(subject.learn(&groups, OPTIMISER).get("computed_tokens"), Some(prefixes.len() as f64));
}

#[test]
fn the_gradient_is_the_same_for_one_two_and_eight_micro_batches() {
    let subject = Subject::new("qwen3");
    let groups = edited(&subject.rollout(), |_, advantage| *advantage += 0.1);
    let alone =
        |group| gradient(&subject, std::slice::from_ref(group), 4096, 1000).1.get("computed_tokens").unwrap() as usize;
    let largest_group = groups.iter().map(alone).max().unwrap();
    let (expected, _) = reference_gradient(&subject, &groups);
    for (pass_tokens, passes) in [(4096, 1.0), (largest_group, 2.0), (1, 8.0)] {
        let (found, metrics) = gradient(&subject, &groups, pass_tokens, 1000);
        assert_eq!(metrics.get("micro_batches"), Some(passes));
        assert!(relative_error(&found, &expected) < 1e-4, "{passes} passes");
    }
}

#[test]
fn the_chunked_head_equals_the_dense_one() {
    let subject = Subject::new("llama");
    let groups = subject.rollout();
    let (dense, _) = gradient(&subject, &groups, 4096, 100_000);
    for chunk in [1, 7, 40] {
        assert!(relative_error(&gradient(&subject, &groups, 4096, chunk).0, &dense) < 1e-5, "chunks of {chunk}");
    }
}

#[test]
fn the_on_policy_ratio_is_one_at_any_split_and_a_later_minibatch_clips() {
    let subject = Subject::new("qwen3");
    let groups = subject.rollout();
    for pass_tokens in [1, 100, 4096] {
        let (_, metrics) = gradient(&subject, &groups, pass_tokens, 13);
        assert!(metrics.get("sampler_gap_max").unwrap() < 1e-4, "{metrics:?}");
        assert_eq!(metrics.get("clip_share"), Some(0.0));
    }
    let fast = Optimiser { learning_rate: 1e-2, ..OPTIMISER };
    assert!(subject.learn(&groups[..1], fast).get("sampler_gap").unwrap() < 1e-5);
    let later = subject.learn(&groups[1..], fast);
    assert!(later.get("clip_share").unwrap() > 0.0);
    assert_eq!(later.get("sampler_gap"), None);
}

#[test]
fn ids_that_their_text_would_not_encode_to_reach_the_learner_unchanged() {
    let subject = Subject::load(&fixture("qwen3"), json!({ "recompute": true }), None).unwrap();
    let asked = ("Spell it.", Draw { grammar: Some("start: /[a-z]{30}/".into()), ..draw(16, json!({})) });
    let is_canonical = |sample: &Sample| {
        subject.policy.chat.tokenizer.encode(&*sample.text, false).unwrap().get_ids()
            == &ids(sample).output[..sample.length - 1]
    };
    let odd = subject.sample(&[asked]).concat().into_iter().filter(|sample| !is_canonical(sample));
    let group: Group = odd.map(|sample| (sample.ids.unwrap(), 1.0)).collect();
    assert!(!group.is_empty());
    // Any other ids would have other log-probabilities than the sampler's.
    assert!(subject.learn(&[group], OPTIMISER).get("sampler_gap_max").unwrap() < 1e-4);
}

#[test]
fn every_end_token_gets_a_gradient() {
    for end in [0, 2, 3] {
        let subject = Subject::new("qwen3");
        let prompt: Arc<[u32]> = subject
            .policy
            .chat
            .prompt_after(&[ChatMessage::new("user", "Stop.")], &[], Opening::Open(None), None)
            .unwrap()
            .ids;
        let log_prob = || subject.logits(&prompt).log_softmax(1, Kind::Float).double_value(&[-1, end.into()]) as f32;
        let before = log_prob();
        let ids = Tokens { prompt: prompt.clone(), output: vec![end], log_probs: vec![before], ..Tokens::default() };
        subject.learn(&[vec![(Arc::new(ids), 1.0)]], OPTIMISER);
        assert!(log_prob() > before + 0.1, "token {end}");
    }
}

#[test]
fn adamw_with_clipping_and_decay_matches_pytorch() {
    let subject = Subject::new("llama-old");
    let (groups, start) = (subject.rollout(), subject.master_weights());
    let settings = Optimiser { betas: [0.8, 0.95], epsilon: 1e-5, weight_decay: 0.3, max_grad_norm: 0.05, ..OPTIMISER };
    for _ in 0..4 {
        assert!(subject.learn(&groups, settings).get("grad_norm").unwrap() > settings.max_grad_norm);
    }
    let error = relative_error(
        &(subject.master_weights() - &start),
        &(reference_training(&subject, &groups, settings, 4) - start),
    );
    assert!(error < 1e-3, "{error}");
}

#[test]
fn a_hundred_small_steps_in_bf16_track_single_precision() {
    let subject = Subject::load(&fixture("qwen3"), json!({ "dtype": "bfloat16" }), None).unwrap();
    let (groups, start) = (subject.rollout(), subject.master_weights());
    let settings = Optimiser { learning_rate: 1e-6, ..OPTIMISER };
    (0..100).for_each(|_| _ = subject.learn(&groups, settings));
    // Updated in bf16 itself, almost no weight would move at all: an error near 1.
    let error = relative_error(
        &(subject.master_weights() - &start),
        &(reference_training(&subject, &groups, settings, 100) - start),
    );
    println!("bf16's update differs from single precision's by {error:.3}");
    assert!(error < 0.2, "{error}");
    assert!(subject.computed_weights().equal(&subject.master_weights().to_kind(Kind::BFloat16)));
}

#[test]
fn empty_groups_stay_finite_and_a_non_finite_gradient_changes_nothing() {
    let state = |subject: &Subject| {
        subject.with(|engine| {
            let optimiser = &engine.trainer.as_ref().unwrap().optimiser;
            let all = [&optimiser.master_weights, &optimiser.gradients, &optimiser.moments[0], &optimiser.moments[1]];
            (flatten(&all.map(|tensors| flatten(tensors))), optimiser.steps)
        })
    };
    let subject = Subject::new("qwen3");
    let groups = subject.rollout();
    let lone = vec![(groups[0][0].0.clone(), 0.0)];
    assert_eq!(subject.learn(&[Vec::new(), lone], OPTIMISER).get("grad_norm"), Some(0.0));
    subject.learn(&groups, OPTIMISER);
    let before = state(&subject);
    assert_eq!(before.0.isfinite().all().int64_value(&[]), 1);

    subject.learn(&[Vec::new()], OPTIMISER);
    let poisoned = edited(&groups, |ids, _| ids.log_probs[0] = f32::NAN);
    assert_eq!(subject.learn(&poisoned, OPTIMISER).get("skipped_updates"), Some(1.0));
    assert_eq!(state(&subject), before);
}
