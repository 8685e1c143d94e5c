use std::collections::BTreeSet;

use super::*;
use crate::torch::infer::{Job, JobOutput};

fn mixed_requests() -> Vec<(&'static str, Draw)> {
    vec![
        ("Hi", draw(6, json!({ "max_tokens": 150 }))),
        (
            "The answer to the task is in a sentence about the sea.",
            draw(1, json!({ "temperature": 0, "max_tokens": 9 })),
        ),
        (
            "The answer to the task is elsewhere.",
            draw(4, json!({ "temperature": 0.6, "top_p": 0.8, "top_k": 20, "max_tokens": 70 })),
        ),
        ("Say it.", Draw { grammar: Some(GRAMMAR.into()), ..draw(3, json!({ "top_p": 0.9, "max_tokens": 40 })) }),
    ]
}

fn outputs(groups: &[Vec<Sample>]) -> Vec<&[u32]> {
    groups.iter().flatten().map(|sample| &*ids(sample).output).collect()
}

#[test]
fn cached_decoding_equals_a_full_forward_pass_at_mixed_lengths() {
    for (name, subject) in Subject::each() {
        let samples = subject.sample(&mixed_requests()).concat();
        assert!(samples.iter().map(|sample| sample.length).collect::<BTreeSet<_>>().len() > 4);
        let group: Group = samples.iter().map(|sample| (sample.ids.clone().unwrap(), 1.0)).collect();
        let expected: Vec<Vec<f32>> =
            ask("log_probs", json!({ "model": subject.weights, "samples": subject.describe(&[group]) }));
        let recorded: Vec<f32> = samples.iter().flat_map(|sample| ids(sample).log_probs.clone()).collect();
        let difference = largest_difference(&Tensor::from_slice(&recorded), &Tensor::from_slice(&expected.concat()));
        assert!(difference < 1e-4, "{name}: {difference}");
    }
}

#[test]
fn a_full_cache_preempts_sequences_without_changing_them() {
    let roomy = Subject::new("qwen3").sample(&mixed_requests());
    let longest = roomy.concat().iter().map(|sample| sample.prompt_tokens).max().unwrap() + 150;
    for (cache_tokens, kernels) in
        [longest, 400, 550].into_iter().flat_map(|tokens| KERNELS.map(|kernels| (tokens, kernels)))
    {
        let options = json!({ "cache_tokens": cache_tokens, "pass_tokens": 16, "kernels": kernels });
        let cramped = Subject::load(&fixture("qwen3"), options, None).unwrap();
        let (asked, form, sampling) = (request(9, "Is it so?"), Default::default(), Sampling::default());
        let requests =
            mixed_requests().into_iter().enumerate().map(|(slot, (question, draw))| (request(slot, question), draw));
        let requests: Vec<_> = requests.collect();
        // A verdict is asked for while the cache is at its fullest.
        let sample = async |(request, draw): &(Request, Draw)| {
            let samples = cramped.policy.sample(request, draw).await.unwrap();
            cramped.policy.decide(&asked, &form, &sampling).await.unwrap();
            samples
        };
        assert_eq!(outputs(&cramped.wait(join_all(requests.iter().map(sample)))), outputs(&roomy));
        let (prefixes, preemptions) =
            cramped.with(|engine| (engine.scheduler.prefixes.len(), engine.scheduler.preemptions));
        assert!(prefixes <= cache_tokens && (preemptions > 0 || cache_tokens > 400), "{cache_tokens}");
    }

    let cramped = Subject::load(&fixture("qwen3"), json!({ "cache_tokens": 400 }), None).unwrap();
    let too_long = cramped.wait(cramped.policy.sample(&request(0, "Hi"), &draw(1, json!({ "max_tokens": 400 }))));
    assert!(too_long.unwrap_err().into_error().to_string().contains("`cache_tokens` is 400"));
}

#[test]
fn a_prompt_is_computed_once_however_often_its_sequences_are_preempted() {
    let question = "The answer to the task is in a sentence about the sea. ".repeat(40);
    let asked = [(&*question, draw(6, json!({ "max_tokens": 60, "ignore_eos": true })))];
    // Only a CPU has an activation cache, which counts the tokens of every pass.
    let sample = |options: Json| {
        let subject = Subject::load(&fixture("qwen3"), options, None).unwrap();
        let samples = subject.sample(&asked);
        (samples, subject.with(|engine| (engine.scheduler.activation_cache.held(), engine.scheduler.preemptions)))
    };
    let (roomy, (least, _)) = sample(json!({ "device": "cpu" }));
    let prompt = roomy[0][0].prompt_tokens;
    assert_eq!(least, prompt + 6 * 59);
    for beside_prompt in [64, 100, 160, 240] {
        let (cramped, (computed, preemptions)) =
            sample(json!({ "device": "cpu", "cache_tokens": prompt + beside_prompt }));
        assert_eq!(outputs(&cramped), outputs(&roomy));
        // Only their own outputs are computed again, which all together are shorter than the prompt.
        let most_again = (preemptions * 59).min(prompt - 1);
        assert!(preemptions > 0 && (least..=least + most_again).contains(&computed), "{beside_prompt}: {computed}");
    }
}

#[test]
fn every_declared_end_token_stops_an_output() {
    let subject = Subject::new("qwen3");
    // One is declared in the config, one more in the generation config, and one by the tokenizer.
    let ends = BTreeSet::from([0, 2, 3]);
    let samples = subject.sample(&[("Go on.", draw(64, json!({ "temperature": 5, "max_tokens": 100 })))]).concat();
    let mut seen = BTreeSet::new();
    for sample in &samples {
        let (last, rest) = ids(sample).output.split_last().unwrap();
        assert!(!rest.iter().any(|token| ends.contains(token)));
        assert_eq!(sample.truncated, !ends.contains(last));
        assert!(!sample.truncated || sample.length == 100);
        seen.extend(ends.get(last));
    }
    assert_eq!(seen, ends);
    assert!(samples.iter().any(|sample| sample.truncated));

    let endless =
        subject.sample(&[("Go on.", draw(16, json!({ "temperature": 5, "max_tokens": 100, "ignore_eos": true })))]);
    assert!(endless[0].iter().all(|sample| sample.length == 100));
}

#[test]
fn a_random_model_follows_a_grammar() {
    let asked = ("Say it.", Draw { grammar: Some(GRAMMAR.into()), ..draw(16, json!({})) });
    for sample in Subject::new("llama").sample(&[asked]).concat() {
        let middle = sample.text.strip_prefix("The answer is ").and_then(|rest| rest.strip_suffix(['.', '!'])).unwrap();
        assert!(
            (3..=12).contains(&middle.len()) && middle.chars().all(|c| c.is_ascii_lowercase() || c == ' '),
            "{middle}"
        );
        assert!(!sample.truncated);
    }
}

#[test]
fn verdicts_match_transformers_and_compute_each_shared_prefix_once() {
    let subject = Subject::load(&fixture("qwen3"), json!({ "pass_tokens": 200 }), None).unwrap();
    let chat = &subject.policy.chat;
    let prompt = |answer: usize, criterion: usize| {
        let question = format!("The task. {} Is it {criterion}?", format!("Answer {answer}. ").repeat(12));
        chat.prompt_after(&[ChatMessage::new("user", question)], &[], Opening::Direct, None).unwrap().ids
    };
    let verdict_tokens: [Vec<i64>; 2] = ask("verdict_tokens", json!({ "model": subject.weights }));
    let [yes, no] = verdict_tokens.map(|tokens| Tensor::from_slice(&tokens));
    let mut prefixes = BTreeSet::new();
    // Two waves, as when a second grader fires later on the same answers.
    for criteria in [0..3, 3..5] {
        let prompts: Vec<Arc<[u32]>> =
            criteria.flat_map(|criterion| (0..3).map(move |answer| prompt(answer, criterion))).collect();
        let asked = request(0, "");
        let decide = |prompt: &Arc<[u32]>| {
            subject.policy.worker.submit(subject.policy.engine, &asked, Job::Decide(prompt.clone()))
        };
        for (prompt, done) in prompts.iter().zip(subject.wait(join_all(prompts.iter().map(decide)))) {
            let Ok(JobOutput::YesLogOdds(odds)) = done else { panic!("no verdict") };
            let logits = reference_logits(&subject.weights, prompt).get(-1);
            let [yes, no] =
                [&yes, &no].map(|tokens| logits.index_select(0, tokens).logsumexp(0, false).double_value(&[]));
            assert!((f64::from(odds) - (yes - no)).abs() < 1e-4);
            prefixes.extend((1..=prompt.len()).map(|length| prompt[..length].to_vec()));
        }
    }
    assert_eq!(subject.with(|engine| engine.scheduler.prefixes.len()), prefixes.len());
}

#[test]
fn an_abandoned_request_leaves_nothing_for_the_next_step() {
    let subject = Subject::new("qwen3");
    let (asked, draw) = (request(0, "Go on."), draw(2, json!({ "max_tokens": 200, "ignore_eos": true })));
    subject.wait(async {
        assert!(futures::FutureExt::now_or_never(subject.policy.sample(&asked, &draw)).is_none());
        subject.policy.forget().await.unwrap();
        subject.policy.worker.drained().await;
    });
    assert_eq!(subject.with(|engine| engine.scheduler.prefixes.len()), 0);
}

#[test]
fn after_an_update_sampling_equals_a_cold_load_of_the_saved_model() {
    for dtype in ["float32", "bfloat16"] {
        let subject = Subject::load(&fixture("llama"), json!({ "dtype": dtype }), None).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let before = subject.sample(&mixed_requests());
        subject.learn(&subject.rollout(), Optimiser { learning_rate: 1e-2, ..OPTIMISER });
        let warm = subject.sample(&mixed_requests());
        subject.wait(subject.policy.save(folder.path())).unwrap();
        let cold =
            Subject::load(folder.path().join("model").to_str().unwrap(), json!({ "dtype": dtype }), None).unwrap();
        let cold = cold.sample(&mixed_requests());
        assert_ne!(outputs(&warm), outputs(&before));
        for (warm, cold) in warm.concat().iter().zip(&cold.concat()) {
            assert_eq!((&ids(warm).output, &ids(warm).log_probs), (&ids(cold).output, &ids(cold).log_probs), "{dtype}");
        }
    }
}
