//! Verdicts' probabilities and temperature, and frozen models in int8.

use rubrium_actors::{Form, Verdict};

use super::*;

const QUESTION: &str = "Is the answer to the task a sentence about the sea?";

fn decide(subject: &Subject, slot: usize, form: &Form, temperature: f64) -> Verdict {
    let sampling = Sampling { temperature: Some(temperature), ..Sampling::default() };
    subject.wait(subject.policy.decide(&request(slot, QUESTION), form, &sampling)).unwrap()
}

fn next_logits(subject: &Subject) -> Tensor {
    let prompt = subject
        .policy
        .chat
        .prompt_after(&[ChatMessage::new("user", QUESTION)], &[], Opening::Direct, None)
        .unwrap()
        .ids;
    reference_logits(&subject.weights, &prompt).get(-1)
}

#[test]
fn a_verdict_is_drawn_at_its_temperature_and_its_probability_is_transformers() {
    let subject = Subject::new("qwen3");
    let (logits, tokens) = (next_logits(&subject), subject.policy.chat.verdict_tokens().unwrap());
    let [yes, no] =
        tokens.map(|ids| logits.index_select(0, &Tensor::from_slice(&ids)).logsumexp(0, false).double_value(&[]));
    let sigmoid = |odds: f64| 1.0 / (1.0 + (-odds).exp());
    // At this temperature, the likelier reply has 73%.
    let drawn: Vec<Verdict> = (0..300).map(|slot| decide(&subject, slot, &Form::default(), (yes - no).abs())).collect();
    assert!(drawn.iter().all(|verdict| (verdict.p[0] - sigmoid(yes - no)).abs() < 1e-4));
    let share = drawn.iter().map(|verdict| verdict.values[0]).sum::<f64>() / 300.0;
    assert!((share - sigmoid((yes - no).signum())).abs() < 0.08, "{share}");
}

#[test]
fn a_scales_expected_level_is_transformers_at_any_temperature() {
    let subject = Subject::new("qwen3");
    let form = Form { levels: json!(5).try_into().unwrap(), ..Form::default() };
    let digits =
        ["1", "2", "3", "4", "5"].map(|digit| i64::from(subject.policy.chat.tokenizer.token_to_id(digit).unwrap()));
    let shares = next_logits(&subject).index_select(0, &Tensor::from_slice(&digits)).softmax(0, Kind::Double);
    let expected = shares.dot(&Tensor::from_slice(&[0.0, 0.25, 0.5, 0.75, 1.0])).double_value(&[]);
    let drawn: Vec<Verdict> = (0..12).map(|slot| decide(&subject, slot, &form, 5.0 * slot as f64)).collect();
    assert!(drawn.iter().all(|verdict| (verdict.p[0] - expected).abs() < 1e-4), "{expected} {drawn:?}");
    assert!(drawn.iter().any(|verdict| verdict.values != drawn[0].values));
    assert_eq!(decide(&subject, 0, &Form { items: Some(3), ..Form::default() }, 0.0).p.len(), 3);
}

#[test]
fn int8_stays_close_for_every_family_and_leaves_a_policy_and_its_reference_exact() {
    let tokens: Vec<u32> = (5..45).collect();
    let error = |name: &str, load: Load| {
        let [exact, quantized] = [false, true].map(|int8| {
            Subject::loaded_as(load, ProcessGroup::current(), &fixture(name), json!({ "int8": int8 }))
                .unwrap()
                .logits(&tokens)
        });
        // The median, since rounding may send a token to another expert.
        ((quantized - &exact).norm_scalaropt_dim(2, 1, false) / exact.norm_scalaropt_dim(2, 1, false))
            .median()
            .double_value(&[])
    };
    let errors = ARCHITECTURES.map(|name| (name, error(name, Load::default())));
    println!("{errors:.3?}");
    assert!(errors.iter().all(|(_, error)| *error > 0.0 && *error < 0.1), "{errors:.3?}");
    for load in [Load { trainable: true, ..Load::default() }, Load { is_reference: true, ..Load::default() }] {
        assert_eq!(error("qwen3", load), 0.0);
    }
}

#[test]
fn every_familys_verdicts_equal_a_full_pass_though_the_last_layer_is_spared() {
    // They share a prefix, and reach past the sliding windows.
    let questions = ["a sea?", "the task?", "a sea?"].map(|end| format!("{} Is it {end}", QUESTION.repeat(3)));
    for (name, subject) in Subject::each() {
        let tokens = subject.policy.chat.verdict_tokens().unwrap();
        for (question, p) in questions.iter().zip(probabilities(&subject, &questions)) {
            let prompt = subject
                .policy
                .chat
                .prompt_after(&[ChatMessage::new("user", question)], &[], Opening::Direct, None)
                .unwrap()
                .ids;
            let logits = subject.logits(&prompt).get(-1);
            let [yes, no] =
                tokens.each_ref().map(|ids| logits.index_select(0, &Tensor::from_slice(ids)).logsumexp(0, false));
            assert!((p - (yes - no).sigmoid().double_value(&[])).abs() < 1e-4, "{name}");
        }
    }
}

/// Asked all at once.
fn probabilities(subject: &Subject, questions: &[String]) -> Vec<f64> {
    let requests: Vec<Request> = questions.iter().map(|question| request(0, question)).collect();
    let verdicts = subject.wait(subject.policy.decide_all(&requests, &Form::default(), &Sampling::default()));
    verdicts.into_iter().map(|verdict| verdict.unwrap().p[0]).collect()
}

#[test]
fn shallow_verdicts_are_the_same_in_any_company_and_leave_samples_exact() {
    let load = |options| Subject::loaded_as(Load::default(), ProcessGroup::current(), SMOLLM, options).unwrap();
    let (exact, shallow) = (load(json!({})), load(json!({ "verdict_depth": 0.66 })));
    let questions =
        ["Is ice cold?", "Is ice hot?", "Is fire hot?"].map(|question| format!("Reply Yes or No. {question}"));
    let together = probabilities(&shallow, &questions);
    let written =
        [&exact, &shallow].map(|subject| subject.sample(&[(&questions[0], draw(1, json!({ "max_tokens": 4 })))]));
    assert_eq!(ids(&written[0][0][0]).log_probs, ids(&written[1][0][0]).log_probs);
    for ((question, p), exact) in questions.iter().zip(together).zip(probabilities(&exact, &questions)) {
        shallow.wait(shallow.policy.forget()).unwrap();
        let alone = probabilities(&shallow, std::slice::from_ref(question))[0];
        assert!((p - alone).abs() < 1e-4 && (p - exact).abs() > 1e-3, "{p} {alone} {exact}");
    }
}
