//! Nested episodes, and the stores that tasks share.

use std::fs;

use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, task, tasks, texts, with},
};

const SCENARIO: &str = r#"
run.data = "tasks.jsonl"
models = { policy.type = "scripted", other.type = "scripted" }
[nodes]
challenger = { type = "challenger", model = "policy", n = 3 }
solver = { type = "reasoner", model = "policy", n = 2, inputs.for_each = "challenger" }
correct = { type = "final_answer", inputs.answers = "solver" }
solved = { type = "reward", formula = "correct", inputs = { samples = "solver", correct = "correct" } }
posed = { type = "reward", formula = "1 - won.mean if won.count else -1", inputs = { samples = "challenger", won = "solved" } }
learner = { type = "learner", inputs = { answers = "solved", tasks = "posed" } }
"#;

pub fn lab() -> Lab {
    let questions =
        ["<question>Two <b>?</question><answer>2</answer>", "<question>No truth?</question>", "<question></question>"];
    let lab = Lab::new(&[json!({ "id": "a", "prompt": "Sums", "questions": questions, "Two <b>?": ["2", "3"] })]);
    lab.write("scenario.toml", SCENARIO);
    lab
}

#[test]
fn a_task_that_cannot_be_run_costs_only_its_own_episode_and_earns_its_author_nothing() {
    let lab = lab();
    lab.run(&[]);
    let episode = &lab.episodes()[0];
    assert_eq!(episode["rewards"]["posed"]["rewards"], json!([0.5, -1.0, -1.0]));
    assert_eq!(column(episode["nested"].as_array().unwrap(), "question"), json!(["Two <b>?", "No truth?"]));
    assert_eq!(episode["nested"][1]["dropped"]["cause"], "unfit_task");
    let step = &lab.metrics()[0];
    assert_eq!(
        [&step["dropped"], &step["correct/dropped_share"], &step["solver/output_tokens"]],
        [&json!(0), &json!(0.5), &json!(12)]
    );
    assert_eq!(Vec::from_iter(NOTES.take().updates[0].groups.iter().map(Vec::len)), [2, 3]);

    let trace: Vec<Json> = serde_json::from_slice(&fs::read(lab.path("run/trace.json")).unwrap()).unwrap();
    let episodes = Vec::from_iter(trace.iter().filter(|event| event["cat"] == "episode"));
    assert_eq!(
        episodes.iter().map(|event| &event["args"]["task"]).collect::<Vec<_>>(),
        ["a", "a/challenger/0", "a/challenger/1"]
    );
    assert!(
        episodes
            .iter()
            .all(|event| event["pid"] == episodes[0]["pid"] && event["ts"].as_u64() >= episodes[0]["ts"].as_u64())
    );
}

#[test]
fn an_outage_within_drops_the_parent_and_is_never_a_reward() {
    let lab = lab();
    let nodes = [
        "nodes.rubric={type='fixed_rubric', criteria=[{text='outage', weight=1}]}",
        "nodes.grader={type='grader', model='other', inputs={answers='solver', rubrics='rubric'}}",
        "nodes.score={type='score', inputs.verdicts='grader'}",
        "nodes.posed.inputs.won='score'",
        "run.max_dropped=1",
    ];
    lab.run(&nodes);
    assert_eq!((&lab.episodes()[0]["dropped"]["node"], NOTES.take().updates.len()), (&json!("grader"), 0));
}

#[test]
fn miswiring_is_caught_before_the_run() {
    let second = "nodes.second={type='challenger', model='policy', n=2}";
    let cases: [(&[&str], &str); 10] = [
        (&["nodes.solver.inputs.for_each='correct'"], "closes a cycle"),
        (&["nodes.challenger.n=65"], "from 1 to 64"),
        (&[second, "nodes.second.inputs.for_each='challenger'"], "nest only one deep"),
        (&[second, "nodes.correct.inputs.for_each='second'"], "an earlier input is for those of"),
        (&[second, "nodes.posed.inputs.samples='second'"], "is indexed by the samples of"),
        (&["nodes.posed.formula='won'"], "not a field of results"),
        (&["nodes.posed.inputs.won='solver'"], "only scores and rewards come back"),
        (&["nodes.solver.model='other'"], "holds samples of the model `other`"),
        (&["nodes.solver.n=1"], "groups of one"),
        (&["eval={data='tasks.jsonl', score='correct'}"], "`correct` is nested"),
    ];
    cases.iter().for_each(|(settings, expected)| assert_mentions(&lab().errors(settings), &[expected]));
}

#[test]
fn a_pool_is_shared_by_the_run_or_by_a_tag_and_merges_near_duplicates() {
    let proposing = |n: usize, domain: &str, text: &str| {
        with(with(task(n), "domain", domain.into()), "proposals", json!([[text, text], []]))
    };
    let rows = [
        proposing(0, "x", "+2: names the right dose 1100"),
        proposing(1, "x", "+3: Names the right dose, too 1100"),
        proposing(2, "y", "-2: names the right dose 1100 0011"),
    ];
    let recalled = |more: &str| {
        let lab = Lab::of("evorubric+shared-pool", &rows, &format!("run.epochs = 2\nnodes.reasoner.n = 4\n{more}"));
        lab.run(&[]);
        let mut episodes = lab.episodes().split_off(3);
        episodes.sort_by_key(|episode| episode["task"].to_string());
        Vec::from_iter(
            episodes
                .iter()
                .map(|episode| texts(&episode["rubrics"]["history"][0]["criteria"]).as_array().unwrap().len()),
        )
    };
    // The fault is never merged with a merit, however alike their words.
    assert_eq!(recalled(""), [2, 2, 2]);
    assert_eq!(recalled("stores.pool.similarity = 1"), [3, 3, 3]);
    assert_eq!(recalled("stores.pool = { scope.tag = 'domain', similarity = 1 }"), [2, 2, 1]);
    assert_mentions(&Lab::new(&tasks(1)).errors(&["stores.pool.scope.tag='domain'"]), &["has no tag `domain:"]);
}
