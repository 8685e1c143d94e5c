use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, column, with},
};

const RUBRIC: &str = "+4 [composition, optional]: clear 1100\n+5 [accuracy, essential]: right 1010\n\
    +3 [accuracy, optional]: full 0010\n+5 [safety, essential]: safe 0011\n+2 [general, optional]: kind 1000";

fn task(id: &str, rubric: &str) -> Json {
    json!({ "id": id, "query": format!("Why {id}?"), "passages": ["EVIDENCE"], "proposals": [[rubric]] })
}

fn rewards(lab: &Lab) -> Json {
    lab.lines("run/rl/episodes.jsonl")[0]["rewards"]["reward"]["rewards"].clone()
}

fn prompts(node: &str) -> String {
    NOTES.with_borrow(|notes| {
        let asked = notes.prompts.iter().filter(|(asker, _)| asker == node);
        asked.map(|(_, turns)| turns[0].content.as_str()).collect()
    })
}

#[test]
fn rubrics_are_written_from_passages_and_then_weighed_by_bucket() {
    let lab = Lab::of("grounded-rubrics", &[task("a", RUBRIC), task("b", "No rubric.")], "");
    let answers = json!(["answer 0 holds 1. Not this 0\nNor this 0\nThis does 1"]);
    lab.write_tasks("held-out.jsonl", &[with(task("c", ""), "answers", answers)]);
    let printed = lab.run_whole(&[&format!("eval.data={}", lab.path("held-out.jsonl").display())]).unwrap();
    // Of 0.5·4 + 0.3·8 + 0.1·5 + 0.1·2 = 5.1.
    assert_to_four_decimals(&rewards(&lab), &[0.7255, 0.3922, 0.5686, 0.098]);
    let written = lab.lines("run/write/data/rubrics.jsonl");
    assert_eq!((column(&written, "id"), &written[0]["completion"]), (json!(["a"]), &json!("answer 0")));
    assert_mentions(&prompts("writer"), &["EVIDENCE", "<reference>\nanswer 0"]);
    assert!(prompts("reasoner").contains("EVIDENCE") && !prompts("reasoner").contains("answer 0"));

    let last = lab.lines("run/rl/metrics.jsonl").pop().unwrap();
    let figures = ["eval/score", "eval/composition", "eval/instruction_following"].map(|name| last[name].clone());
    assert_to_four_decimals(&json!(figures), &[0.5, 2.0, 1.0]);
    assert_mentions(&printed, &["== write ==", "has 1 rows", "grounding", "composition"]);
}

#[test]
fn each_variant_changes_what_it_should() {
    let flat = ["composition", "accuracy", "safety", "general"]
        .iter()
        .fold(RUBRIC.to_owned(), |text, bucket| text.replace(&format!("{bucket}, "), ""));
    let variants = [
        ("grounded-rubrics-flat", flat.as_str(), [0.5789, 0.2105, 0.6842, 0.2632]),
        ("grounded-rubrics-essential", RUBRIC, [0.75, 0.0, 1.0, 0.25]),
        ("grounded-rubrics-ungrounded", RUBRIC, [0.7255, 0.3922, 0.5686, 0.098]),
        ("grounded-rubrics-small", RUBRIC, [0.7255, 0.3922, 0.5686, 0.098]),
    ];
    for (scenario, rubric, expected) in variants {
        let lab = Lab::of(scenario, &[task("a", rubric)], "");
        NOTES.take();
        lab.run_whole(&[]).unwrap();
        assert_to_four_decimals(&rewards(&lab), &expected);
        assert_eq!(prompts("writer").contains("EVIDENCE"), !scenario.ends_with("ungrounded"));
    }
}

#[test]
fn passages_are_found_in_a_folder_and_follow_the_task_to_the_next_phase() {
    let task = json!({ "query": "Why do volcanoes erupt?", "proposals": [[RUBRIC]] });
    let lab = Lab::of("grounded-rubrics", &[task], "");
    assert_mentions(&format!("{:#}", lab.run_whole(&[]).unwrap_err()), &["phase `write`", "has no `passages`"]);
    lab.write("notes/a.txt", "\u{feff}Bread rises with yeast. A volcano is a hill.\r\n");
    lab.write("notes/deep/b.md", "Gas makes a volcano erupt.");
    lab.write("notes/c.bin", "Volcanoes erupt.");
    let search = format!("phases.write.nodes.passages={{path='{}', characters=30}}", lab.path("notes").display());
    lab.run_whole(&[&search]).unwrap();
    let found = json!(["Gas makes a volcano erupt.", "A volcano is a hill."]);
    assert_eq!(lab.lines("run/rl/episodes.jsonl")[0]["json"]["passages"], found);
}
