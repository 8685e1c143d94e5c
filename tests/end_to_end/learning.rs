//! The learner's options and metrics, and supervised training.

use std::fs;

use rubrium::Loss;
use serde_json::{Value as Json, json};

use crate::{
    reference::fixture,
    scripted::NOTES,
    support::{Lab, assert_mentions},
};

/// Rewards each answer with its entry in the task's `rewards`.
const LEARNING: &str = r#"
run = { data = "tasks.jsonl", epochs = 1, batch = 4 }
models.policy = { type = "scripted", sampling.max_tokens = 50 }

[nodes]
reasoner = { type = "reasoner", model = "policy", n = 2 }
reward = { type = "reward", formula = "task.rewards[samples.index]", inputs.samples = "reasoner" }
learner = { type = "learner", inputs.answers = "reward" }
"#;

const SUPERVISED: &str = r#"
run = { data = "tasks.jsonl", epochs = 1, max_dropped = 0.5 }
models.policy.type = "scripted"
nodes.warm_up.type = "supervised"
"#;

fn lab(scenario: &str, tasks: &[Json]) -> Lab {
    let lab = Lab::new(tasks);
    lab.write("scenario.toml", scenario);
    lab
}

fn rewarded(rewards: &[[f64; 2]]) -> Lab {
    let task = |(n, rewards)| json!({ "prompt": format!("Say {n}."), "rewards": rewards });
    lab(LEARNING, &rewards.iter().enumerate().map(task).collect::<Vec<_>>())
}

#[test]
fn each_loss_has_its_advantages_clip_and_length() {
    let lab = rewarded(&[[0.0, 0.5]]);
    let cases = [
        ("{}", Loss::Dapo, 1.0, [0.8, 1.28]),
        ("{loss='grpo',clip=[0.8,1.2]}", Loss::Grpo, 1.0, [0.8, 1.2]),
        ("{loss='dr_grpo'}", Loss::DrGrpo { length: 50 }, 0.25, [0.8, 1.28]),
        ("{loss='dr_grpo',loss_length=9}", Loss::DrGrpo { length: 9 }, 0.25, [0.8, 1.28]),
        ("{loss='gspo'}", Loss::Gspo, 1.0, [0.9997, 1.0004]),
    ];
    for (n, (options, loss, advantage, clip)) in cases.into_iter().enumerate() {
        let options = if n == 0 { "run.seed=0".into() } else { format!("nodes.learner={options}") };
        lab.run_in(&n.to_string(), &["nodes.learner.advantage_epsilon=0", &options]).unwrap();
        let update = NOTES.take().updates.remove(0);
        let advantages: Vec<f64> = update.groups[0].iter().map(|(_, advantage)| *advantage).collect();
        assert_eq!((update.loss, advantages, update.optimiser.clip), (loss, vec![-advantage, advantage], clip));
    }
}

#[test]
fn constant_groups_are_split_by_success_even_when_declined() {
    let lab = rewarded(&[[1.0, 1.0], [0.5, 0.5], [0.2, 0.2], [0.0, 1.0]]);
    for (out, setting, succeed) in
        [("a", "nodes.learner.decline_constant=true", 0.5), ("b", "nodes.learner.success=1", 0.25)]
    {
        lab.run_in(out, &[setting]).unwrap();
        let step = &lab.lines(&format!("{out}/metrics.jsonl"))[0];
        let shares = ["constant", "all_succeed", "all_fail"].map(|name| &step[format!("learner/answers/{name}_share")]);
        assert_eq!(json!(shares), json!([0.75, succeed, 0.75 - succeed]));
    }
}

#[test]
fn each_input_has_its_share_of_the_trained_tokens() {
    let lab = rewarded(&[[0.0, 1.0]]);
    lab.run(&[
        "nodes.lone={type='reasoner',model='policy',n=6}",
        "nodes.lone_reward={type='reward',formula='1',inputs.samples='lone'}",
        "nodes.learner.inputs.more=lone_reward",
    ]);
    let step = &lab.metrics()[0];
    assert_eq!(json!([step["learner/answers/token_share"], step["learner/more/token_share"]]), json!([0.25, 0.75]));
}

#[test]
fn bad_learning_options_are_named() {
    let lab = rewarded(&[[0.0, 1.0]]);
    let errors = lab.errors(&["nodes.learner={kl={model='policy',weight=-1},loss_length=5,learning_rat=1}"]);
    assert_mentions(&errors, &["another model", "`kl.weight`", "only `dr_grpo`", "did you mean `learning_rate`"]);
    assert_mentions(&lab.errors(&["nodes.learner.kl={model='initial',weight=1}"]), &["no model is named `initial`"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn kl_starts_at_zero_and_pulls_samples_of_no_advantage_towards_its_model() {
    let lab = rewarded(&[[1.0, 1.0], [1.0, 1.0]]);
    let run = |initial: &str, out: &str| {
        format!(
            "run scenario.toml --set models.policy={{type='torch',weights='{}',dtype='float32'}} --set run.epochs=12 \
             --set models.initial={{type='torch',weights='{initial}',dtype='float32'}} --out {out} \
             --set nodes.reasoner={{n=16,sampling.max_tokens=16}} --set nodes.reward.formula='1' \
             --set nodes.learner={{learning_rate=0.01,minibatch=1,kl={{model='initial',weight=1}}}}",
            fixture("qwen3")
        )
    };
    let kl = |out: &str, step: usize| lab.lines(&format!("{out}/metrics.jsonl"))[step]["learner/kl"].as_f64().unwrap();
    // Its own starting weights have nothing to teach it.
    let error = lab.rubrium_fails(&format!("{} --set run.steps=1", run(&fixture("qwen3"), "same")));
    assert_mentions(&error, &["never made a real update"]);
    assert!(kl("same", 0) < 1e-8);
    lab.rubrium(&run(&fixture("llama"), "other"));
    assert!(kl("other", 11) < 0.7 * kl("other", 0), "{}, then {}", kl("other", 0), kl("other", 11));

    let renamed = lab.path("same/model/tokenizer.json");
    fs::write(&renamed, fs::read_to_string(&renamed).unwrap().replace("<|eot_id|>", "<|other|>")).unwrap();
    assert_mentions(&lab.rubrium_fails(&run("./same/model", "bad")), &["`initial` has another vocabulary"]);
}

#[test]
fn supervised_trains_on_the_completion_alone_and_skips_what_is_too_long() {
    let tasks = [json!({ "prompt": "Hi", "completion": "Ho" }), json!({ "prompt": "Go", "completion": "On and on" })];
    let lab = lab(SUPERVISED, &tasks);
    lab.run(&["nodes.warm_up={system='S',prompt='{{ question }}?',max_length=6,warmup_steps=4}"]);
    let update = NOTES.take().updates.remove(0);
    let text = |ids: &[u32]| ids.iter().filter_map(|&id| char::from_u32(id)).collect::<String>();
    let examples: Vec<_> =
        update.groups.iter().flatten().map(|(ids, _)| [text(&ids.prompt), text(&ids.output)]).collect();
    assert_eq!(examples, [["SHi?", "Ho"]]);
    assert_eq!((update.loss, update.optimiser.learning_rate), (Loss::CrossEntropy, 2.5e-6));
    assert_eq!(lab.metrics()[0]["dropped/example_too_long"], 1);

    lab.write_tasks("tasks.jsonl", &[tasks[0].clone(), json!({ "prompt": "Go" })]);
    assert_mentions(&lab.errors(&[]), &["tasks.jsonl:2", "no completion"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_supervised_model_writes_its_completions_and_stops() {
    let tasks = [
        json!({ "prompt": "Is it wet?", "completion": "Yes" }),
        json!({ "prompt": "And?", "completion": "No, the sea." }),
    ];
    let lab = lab(SUPERVISED, &tasks);
    lab.rubrium(&format!(
        "run scenario.toml --set models.policy={{type='torch',weights='{}'}} --set run.epochs=60 \
         --set nodes.warm_up.learning_rate=0.01 --out tuned",
        fixture("qwen3")
    ));
    lab.write("scenario.toml", LEARNING);
    lab.rubrium(
        "run scenario.toml --set models.policy={type='torch',weights='./tuned/model',sampling.temperature=0} \
         --set remove=['nodes.learner'] --set eval.score=reward --set nodes.reward.formula='1' --out run",
    );
    let episodes = lab.lines("run/eval.jsonl");
    assert_eq!(episodes.len(), 2);
    for episode in episodes {
        let task = tasks.iter().find(|task| task["prompt"] == episode["question"]).unwrap();
        assert_eq!(episode["answers"][0]["text"], task["completion"]);
    }
}
