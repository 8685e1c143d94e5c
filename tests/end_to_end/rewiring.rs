//! The general pieces that new schemes are wired from.

use rubrium::Loss;
use serde_json::json;

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, task, with},
};

fn prompts_of(node: &str) -> Vec<String> {
    let asked = NOTES.with_borrow(|notes| notes.prompts.clone());
    asked.into_iter().filter(|(name, _)| name == node).map(|(_, mut turns)| turns.pop().unwrap().content).collect()
}

#[test]
fn a_prompt_reads_any_port_that_it_names_and_no_other_is_taken() {
    let more = r#"[nodes]
        reasoner.n = 2
        keep = { type = "write", to = "rows.jsonl", inputs.samples = "again" }
        second = { type = "grader", model = "judge", prompt = "{{ criterion.text }} {{ inputs.score[index] }}", inputs = { answers = "reasoner", rubrics = "rubric", score = "score" } }
        [nodes.again]
        type = "reasoner"
        model = "policy"
        n = 1
        prompt = "{{ inputs.all | join('+') }} {{ inputs.rubric[0].text }} {{ inputs.met[0][0].met }} {{ inputs.reward }}"
        inputs = { all = "reasoner", rubric = "rubric", met = "second", reward = "reward" }"#;
    let lab = Lab::of("grpo", &[task(0)], more);
    lab.run(&[]);
    assert_eq!(prompts_of("again"), ["answer 0+answer 1 base 1000 1.0 [1.0, 0.0]"]);
    assert_eq!(prompts_of("second"), ["base 1000 1.0", "base 1000 0.0"]);
    assert_mentions(&lab.errors(&["nodes.again.inputs.unread='score'"]), &["no template of its reads `inputs.unread`"]);
    let unlike = [
        "nodes.third={type='reasoner', model='policy', paired=['a', 'b'], prompt='{{ inputs.a }}{{ inputs.b }}', inputs={a='reasoner', b='again'}}",
    ];
    assert_mentions(&lab.errors(&unlike), &["is indexed by the samples of"]);
}

#[test]
fn rewards_are_normalised_apart_before_they_are_summed() {
    let more = r#"[nodes]
        reasoner.n = 4
        length = { type = "reward", formula = "100 * (samples.index == 3)", inputs.samples = "reasoner" }
        reward = { formula = "score + length", normalise = ["score", "length"], inputs.length = "length" }"#;
    let lab = Lab::of("grpo", &[task(0)], more);
    lab.run(&[]);
    assert_to_four_decimals(&lab.episodes()[0]["rewards"]["reward"]["rewards"], &[1.1547, -1.1547, -1.1547, 1.1547]);
    assert!(!cfg!(feature = "torch") || crate::recompute::recompute(&lab).0);
    assert_mentions(&lab.errors(&["nodes.reward.normalise=['samples']"]), &["no input of scores or rewards"]);
}

#[test]
fn dpo_takes_the_tasks_own_pair() {
    let more = "remove = ['nodes.learner']\nnodes.learner = { type = 'dpo', preference = true, beta = 0.5 }";
    let lab = Lab::of("grpo", &[json!({ "prompt": "Q", "chosen": "ab", "rejected": "c" })], more);
    lab.run(&[]);
    let [update] = &NOTES.take().updates[..] else { panic!() };
    let halves = Vec::from_iter(update.groups.iter().flatten().map(|(ids, sign)| (ids.output.clone(), *sign)));
    assert_eq!((update.loss, halves), (Loss::Dpo, vec![(vec![97, 98], 1.0), (vec![99], -1.0)]));
    assert_eq!(update.kl.as_ref().unwrap().reference, [vec![-2.0; 2], vec![-2.0]]);
    assert_mentions(&Lab::of("grpo", &[task(0)], more).errors(&[]), &["has no `chosen` and `rejected`"]);
}

#[test]
fn a_grader_and_a_verifier_learn_from_a_stronger_ones_verdicts() {
    let more = r#"[nodes]
        reasoner.n = 2
        pupil = { type = "grader", model = "verifier", replies.n = 3, inputs = { answers = "reasoner", rubrics = "base", labels = "grade_base" } }
        checker = { type = "meta_verifier", model = "verifier", replies.n = 3, inputs = { rubrics = "generator", labels = "verifier" } }
        graded = { type = "reward", formula = "right", inputs = { samples = "pupil.replies", right = "pupil.agreement" } }
        checked = { type = "reward", formula = "right", inputs = { samples = "checker.replies", right = "checker.agreement" } }
        teach = { type = "learner", model = "verifier", inputs = { graded = "graded", checked = "checked" } }"#;
    let row =
        with(with(task(0), "replies", json!(["Yes", "No", "Hm"])), "proposals", json!([["+1: bogus 10\n+1: fine 01"]]));
    let lab = Lab::of("evorubric", &[row], &format!("run.epochs = 1\n{more}"));
    lab.run(&[]);
    let rewards = &lab.episodes()[0]["rewards"];
    assert_eq!(rewards["graded"]["rewards"], json!([1.0, 0.0, 0.0, 0.0, 1.0, 0.0]));
    assert_eq!(rewards["checked"]["rewards"], json!([0.0, 1.0, 0.0, 1.0, 0.0, 0.0]));
    assert!(NOTES.take().updates.iter().any(|update| update.groups.iter().map(Vec::len).eq([3; 4])));
    assert_mentions(&lab.errors(&["nodes.graded.inputs.right='base_score'"]), &["is indexed by the samples of"]);
}

#[test]
fn a_simulated_judge_that_is_trained_errs_less() {
    let lab = Lab::new(&[]);
    let more = "run = { batch = 8, steps = 20 }\neval = { split = 0.05 }\nmodels.judge.error_rate = 0.45\nnodes.train_judge.learning_rate = 2e-5";
    lab.write("scenario.toml", &format!("extends = 'rubric-arm+simulated'\n{more}"));
    lab.run(&[]);
    let scores = Vec::from_iter(lab.metrics().iter().filter_map(|step| step["eval/score"].as_f64()));
    assert!(scores[1] > scores[0] + 0.1, "{scores:?}");
}

#[test]
fn each_answer_searches_with_a_query_of_its_own() {
    let more = r#"[nodes]
        query = { type = "reasoner", model = "policy", n = 2 }
        search = { type = "passages", path = "library", most = 1, inputs.queries = "query" }
        reasoner = { type = "reasoner", model = "policy", paired = ["found"], prompt = "{{ inputs.found[0] }}", inputs.found = "search" }
        asked = { type = "reward", formula = "score", inputs = { samples = "query", score = "score" } }
        learner.inputs.queries = "asked"
    "#;
    let row = with(with(task(0), "query", json!(["owls", "whales"])), "reasoner", json!(["answer 0", "answer 1"]));
    let lab = Lab::of("grpo", &[row], &format!("remove = ['nodes.reasoner']\n{more}"));
    lab.write("library/a.txt", "Whales sing.");
    lab.write("library/b.txt", "Owls hoot.");
    lab.run(&[]);
    assert_eq!(prompts_of("reasoner"), ["Owls hoot.", "Whales sing."]);
    assert_eq!(lab.episodes()[0]["rewards"]["asked"]["rewards"], json!([1.0, 0.0]));
}
