//! Plain GRPO, Rubrics as Rewards, DR Tulu, RLCER and RuscaRL.

use serde_json::{Value as Json, json};

use super::rubric;
use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, texts},
};

const FOUR_ANSWERS: &str = "nodes.reasoner.n = 4";

fn rewards(lab: &Lab, episode: usize, node: &str) -> Json {
    lab.episodes()[episode]["rewards"][node]["rewards"].clone()
}

#[test]
fn plain_grpo_rewards_the_tasks_rubric() {
    for scenario in ["grpo", "grpo+small"] {
        let lab =
            Lab::of(scenario, &[json!({ "prompt": "?", "rubric": rubric(&[(3, "1100"), (1, "1010")]) })], FOUR_ANSWERS);
        lab.run(&[]);
        assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[1.0, 0.75, 0.25, 0.0]);
    }
}

#[test]
fn rubrics_as_rewards_weighs_by_category_or_asks_for_one_rating() {
    let task = |descriptions: &[(&str, i32)]| {
        let item =
            |(description, weight): &(&str, i32)| json!({ "title": "T", "description": description, "weight": weight });
        json!({ "question": "?", "reference_answer": "!", "rubric": descriptions.iter().map(item).collect::<Json>() })
    };
    let explicit = task(&[
        ("Essential Criteria: a 1000", 5),
        ("Important Criteria: b 1100", 4),
        ("Optional Criteria: c 1010", 1),
        ("Pitfall Criteria: Avoids d 1001", -2),
    ]);
    let lab = Lab::of("rar", &[explicit], FOUR_ANSWERS);
    assert_mentions(&lab.errors(&[]), &["pitfalls"]);
    lab.run(&["run.pitfalls=merits"]);
    // Of 1 + 0.7 + 0.3 + 0.9.
    assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[1.0, 0.2414, 0.1034, 0.3103]);

    let lab = Lab::of(
        "rar-implicit",
        &[task(&[("Essential Criteria: a 9630", 5), ("Optional Criteria: b", 1)])],
        FOUR_ANSWERS,
    );
    NOTES.take();
    lab.run(&[]);
    assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[1.0, 0.6667, 0.3333, 0.0]);
    let asked: Vec<_> = NOTES.take().prompts.into_iter().filter(|(node, _)| node == "grader").collect();
    assert_eq!(asked.len(), 4);
    assert_mentions(&asked[0].1[0].content, &["a 9630", "+0.3: ", "from 1 (worst) to 10 (best)"]);
}

#[test]
fn dr_tulu_scores_with_the_new_criteria_and_keeps_the_five_most_telling() {
    let first = "+1: wide 2200\n-1: fault 0022\n+1: constant 1111\n+1: narrow 1000";
    let second = "+1: wide 2200\n+1: a 2000\n+1: b 2110\n+1: c 0220\n+1: d 1100";
    for scenario in ["dr-tulu", "dr-tulu-small"] {
        let task = json!({ "id": "q", "prompt": "?", "rubric": ["base 2100"], "proposals": [[first], [second]] });
        let lab = Lab::of(scenario, &[task], FOUR_ANSWERS);
        let pool = |steps: u64| texts(&json!(lab.run(&[&format!("run.steps={steps}")]).stores["pool"]["q"]));
        assert_eq!(pool(1), json!(["wide 2200", "fault 0022", "narrow 1000"]));
        // Of W⁺ = 4: 1 + 1 + 0.5 + 0.5, then 0.5 + 1 + 0.5, then twice 0.5 − 1.
        assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[0.75, 0.5, -0.125, -0.125]);
        // The deviations are 0.5 for wide, fault and c, 0.43 for a, 0.35 for b, 0.25 for d and 0.22 for narrow.
        assert_eq!(pool(2), json!(["wide 2200", "fault 0022", "a 2000", "b 2110", "c 0220"]));
        assert_eq!(NOTES.take().updates[0].groups.len(), 1);
    }
}

#[test]
fn rlcer_counts_the_criteria_that_go_with_being_right() {
    let answers = ["answer 0 \\boxed{4}", "answer 1 \\boxed{4.0}", "answer 2 \\boxed{5}", "answer 3"];
    let proposals = json!([["+3: 1100\n+1: constant 1111\n+2: contrary 0011\n+5: unrelated 1010", "+1: 1110"]]);
    let task = json!({ "prompt": "2 + 2?", "ground_truth": "4", "answers": answers, "proposals": proposals });
    for scenario in ["rlcer", "rlcer-small"] {
        let lab = Lab::of(scenario, std::slice::from_ref(&task), "nodes = { reasoner.n = 4, generator.n = 2 }");
        lab.run(&["run.epochs=1"]);
        // The valid criteria sum to 4, 4, 1 and 0.
        assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[2.0, 2.0, -0.75, -1.0]);
        assert_to_four_decimals(&rewards(&lab, 0, "rubric_reward"), &[0.25, 1.0]);
        assert_eq!(NOTES.take().updates[0].groups.len(), 2);
    }
    assert_mentions(&Lab::of("rlcer", &[json!({ "prompt": "?" })], "").errors(&[]), &["tasks.jsonl:1", "ground_truth"]);
}

#[test]
fn ruscarl_shows_less_of_the_rubric_to_each_answer_and_as_it_goes_and_trains_without_it() {
    let criteria: Vec<String> = (0..6).map(|n| format!("hint{n} 1")).collect();
    let lab = Lab::of("ruscarl", &[json!({ "prompt": "Why?", "rubric": criteria })], FOUR_ANSWERS);
    lab.write_tasks("held-out.jsonl", &[json!({ "prompt": "How?", "rubric": criteria })]);
    lab.run(&["run.steps=5", &format!("eval.data={}", lab.path("held-out.jsonl").display())]);
    let notes = NOTES.take();
    let asked = notes.prompts.iter().filter(|(node, _)| node == "reasoner");
    let hints: Vec<usize> = asked.map(|(_, turns)| turns[0].content.matches("hint").count()).collect();
    // Shares of 1, 2/3, 1/3 and 0; half of those at progress 0.2; then none. Held-out tasks come first and last.
    assert_eq!(hints, [&[0, 6, 4, 2, 0, 3, 2, 1, 0][..], &[0; 13]].concat());
    assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[1.0; 4]);
    for (ids, _) in &notes.updates[0].groups[0] {
        assert_eq!(ids.prompt.iter().map(|&c| char::from_u32(c).unwrap()).collect::<String>(), "Why?");
        assert_eq!(ids.log_probs, [-2.0; 3]);
    }
}

#[test]
fn the_tutorials_scheme_pays_extra_for_rare_criteria_and_remembers_them() {
    let tutorial = include_str!("../../../docs/guides/own-scheme.md");
    let scheme =
        tutorial.split("```").filter_map(|block| block.strip_prefix("toml\nextends = \"grpo\"")).last().unwrap();
    let lab = Lab::of("grpo", &[json!({ "prompt": "?", "rubric": ["common 1110", "rare 1000"] })], scheme);
    lab.run(&["run.epochs=2", "nodes.reasoner.n=4"]);
    assert_to_four_decimals(&rewards(&lab, 0, "reward"), &[1.5, 0.5, 0.5, 0.0]);
    assert_to_four_decimals(&rewards(&lab, 1, "reward"), &[1.75, 0.5, 0.5, 0.0]);
}

#[test]
fn the_simulated_overlay_runs_a_scheme_with_no_model() {
    let lab = Lab::new(&[]);
    for scheme in ["grpo", "dr-tulu", "ruscarl", "rar-implicit"] {
        lab.rubrium(&format!("run {scheme}+simulated --set run.max_tasks=4 --out {scheme}"));
        assert!(lab.lines(&format!("{scheme}/metrics.jsonl"))[0]["learner/answers/abs_advantage"].as_f64() > Some(0.0));
    }
}
