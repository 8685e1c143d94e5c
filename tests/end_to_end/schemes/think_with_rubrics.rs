use serde_json::{Value as Json, json};

use super::rubric;
use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, column},
};

/// The first answer meets 2 of its 3 hard rules and 3 of its 4 principles, and half of the gold rubric. The second has
/// an empty rubric, the third none, and the fourth no answer.
fn run(scenario: &str) -> Lab {
    let rules = [
        "1 [Hard Rule]",
        "1 [Hard Rule]",
        "0 [Hard Rule]",
        "1 [Principle]",
        "1 [Principle]",
        "1 [Principle]",
        "0 [Principle]",
    ];
    let lines: String = rules.iter().zip(1..).map(|(rule, n)| format!("{n}. Rule {n} {rule}\n")).collect();
    let answers = [
        format!("<rubric>\n{lines}</rubric>\n<answer>answer 0</answer>"),
        "<rubric></rubric><answer>answer 1</answer>".into(),
        "<answer>answer 2</answer>".into(),
        format!("<rubric>\n{lines}</rubric>\nanswer 3"),
    ];
    let task = json!({ "id": "q", "prompt": "?", "rubric": rubric(&[(1, "1111"), (1, "0111")]), "answers": answers });
    let small = if scenario.ends_with("small") { "remove = ['eval']" } else { "" };
    let lab = Lab::of(scenario, &[task], &format!("{small}\nphases.rl = {{ run.steps = 1, nodes.reasoner.n = 4 }}"));
    NOTES.take();
    lab.run_whole(&["phases.warm-up.run.epochs=1", "phases.verifier.run.epochs=1"]).unwrap();
    lab
}

fn rewards(lab: &Lab) -> Json {
    lab.lines("run/rl/episodes.jsonl")[0]["rewards"]["reward"]["rewards"].clone()
}

fn text(ids: &[u32]) -> String {
    ids.iter().filter_map(|&c| char::from_u32(c)).collect()
}

#[test]
fn one_command_teaches_warms_up_trains_a_verifier_and_rewards_the_whole_trajectory() {
    let lab = run("think-with-rubrics");
    assert_to_four_decimals(&rewards(&lab), &[0.58, 0.3, 0.0, 0.0]);
    let step = &lab.lines("run/rl/metrics.jsonl")[0];
    assert_to_four_decimals(&json!([step["self_consistency/mean"]]), &[0.175]);
    assert!(step["reasoner/thinking_tokens"].as_f64().unwrap() > 50.0);

    let verdicts = lab.lines("run/label/data/verdicts.jsonl");
    assert_eq!(verdicts[0]["completion"], r#"{"verdicts": {"1": "Yes", "2": "No"}}"#);
    let notes = NOTES.take();
    let [warm_up, verifier, rl] = &notes.updates[..] else { panic!("{} updates", notes.updates.len()) };
    let taught = &warm_up.groups[0][0].0;
    assert_mentions(
        &text(&taught.output),
        &["<rubric>\n1. Rule 1 1 [Hard Rule]", "</rubric>\n<answer>\nanswer 0\n</answer>"],
    );
    assert_eq!((verifier.groups.len(), rl.optimiser.learning_rate), (2, 1e-7));

    // Each model is trained on the very prompts that it then gets, and the verifier sees the answer alone.
    let last = |node: &str| -> Vec<String> {
        let asked = notes.prompts.iter().filter(|(asker, _)| asker == node);
        asked.map(|(_, turns)| turns.iter().map(|turn| turn.content.as_str()).collect()).collect()
    };
    assert_eq!(&text(&taught.prompt), last("reasoner").last().unwrap());
    assert!(verifier.groups.iter().any(|group| text(&group[0].0.prompt) == last("grade_gold")[1]));
    assert!(!last("grade_gold").concat().contains("Rule"));
    assert_eq!(last("grade_gold").len(), 1 + 4);
}

#[test]
fn each_variant_changes_the_reward_as_stated() {
    // The first answer has 0.5 on the gold rubric, 0.7 on its own, and 0.4 for the format.
    let variants = [
        ("think-with-rubrics-gold", [0.48, 0.8, 0.0, 0.0]),
        ("think-with-rubrics-own", [0.64, 0.0, 0.0, 0.0]),
        ("think-with-rubrics-equal", [0.56, 0.4, 0.0, 0.0]),
        ("think-with-rubrics-mostly-gold", [0.54, 0.5, 0.0, 0.0]),
        ("think-with-rubrics-direct", [0.5, 1.0, 1.0, 0.0]),
        ("think-with-rubrics-free", [0.5, 1.0, 1.0, 0.0]),
        // It aims at 2 criteria, so 7 earn nothing for the format, and 0 earn 0.6.
        ("think-with-rubrics-small", [0.5, 0.42, 0.0, 0.0]),
    ];
    for (scenario, expected) in variants {
        let lab = run(scenario);
        assert_to_four_decimals(&rewards(&lab), &expected);
        let taught = column(&lab.lines("run/teach/data/trajectories.jsonl"), "completion").to_string();
        assert_eq!(taught.contains("<rubric>"), !scenario.ends_with("direct"));
    }
}

#[test]
fn a_split_that_the_warm_up_would_have_seen_is_refused() {
    let error = Lab::of("think-with-rubrics", &[], "eval.split = 0.1").run_whole(&[]).unwrap_err();
    assert_mentions(&error.to_string(), &["`teach` would have seen"]);
}

#[test]
fn an_own_rubric_of_checks_needs_no_verifier() {
    let trajectory =
        |call, answer| format!("<rubric>\n- no_commas [Rule]\n- {call} [Rule]\n</rubric>\n<answer>{answer}</answer>");
    let answers =
        [trajectory("max_words(2)", "Yes."), trajectory("max_words(2)", "It is so."), trajectory("rhymes", "Yes.")];
    let task = json!({ "prompt": "?", "rubric": [{ "check": "no_digits", "weight": 1 }], "answers": answers });
    for (scenario, expected, taught) in
        [("think-with-checks", [1.0, 0.75, 0.0], "<rubric>"), ("think-with-checks-direct", [1.0; 3], "<answer>")]
    {
        let small = "remove = ['phases.rl.eval', 'phases.rl.extends']\nphases.rl = { run = { data = 'tasks.jsonl', steps = 1 }, nodes.reasoner.n = 3 }";
        let lab = Lab::of(scenario, std::slice::from_ref(&task), small);
        NOTES.take();
        let error = lab.run_whole(&[]).err().map(|error| error.root_cause().to_string());
        assert_eq!(
            error.map(|error| error.contains("never made a real update")),
            (expected == [1.0; 3]).then_some(true)
        );
        assert_to_four_decimals(&rewards(&lab), &expected);
        assert!(text(&NOTES.take().updates[0].groups[0][0].0.output).starts_with(taught));
    }
}
