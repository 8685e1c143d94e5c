//! Episodes worked out by hand from the formulas in docs/schemes/evorubric.md, through the built-in scenario's real actors.

use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_to_four_decimals, texts},
};

/// The second visit to a task, after a first that put `pool` in its pool, and the pool that it leaves.
fn second_visit(base: &[(i32, &str)], pool: &str, proposals: [&str; 4], tokens: [u32; 4]) -> (Json, Json) {
    let rubric: Vec<Json> = base.iter().map(|(weight, text)| json!({ "text": text, "weight": weight })).collect();
    let lab = Lab::new(&[
        json!({ "id": "q", "prompt": "?", "rubric": rubric, "tokens": tokens, "proposals": [[pool, pool], proposals] }),
    ]);
    let state = lab.run(&["run.epochs=2"]);
    (lab.episodes().remove(1), texts(&json!(state.stores["pool"]["q"])))
}

#[test]
fn the_first_worked_example() {
    let (episode, pool) = second_visit(
        &[(4, "1110"), (2, "1010"), (-3, "0011")],
        "+3: mastered 1111\n+2: telling 1100\n-5: failed 1111\n-1: avoided 0000",
        ["+5: 1100\n-2: 0001\n+1: bogus", "+3: new 1010\n+1: 1111", "+4: best 1000", "Here are my criteria!"],
        [10, 10, 6144, 10],
    );
    assert_to_four_decimals(&episode["scores"]["base_score"], &[1.0, 0.6667, 0.5, -0.5]);
    assert_to_four_decimals(&episode["scores"]["history_score"], &[1.0, 1.0, 0.0, 0.0]);
    assert_to_four_decimals(&episode["scores"]["peers.rho"], &[0.4236, 0.3758, 0.7294, 0.0]);
    assert_to_four_decimals(&episode["rewards"]["rubric_reward"]["rewards"], &[1.6157, 1.8758, 2.7294, -2.0]);
    assert_to_four_decimals(&episode["rewards"]["answer_reward"]["rewards"], &[2.0, 1.375, 0.1667, -0.525]);
    let advantages = [[1.2586, 0.6272, -0.5935, -1.2923], [0.3094, 0.4530, 0.9242, -1.6867]];
    assert_to_four_decimals(&episode["advantages"]["learner"]["answers"], &advantages[0]);
    assert_to_four_decimals(&episode["advantages"]["learner"]["rubrics"], &advantages[1]);
    assert_eq!(texts(&episode["pool_changes"]["memory"]["retired"]), json!(["mastered 1111", "avoided 0000"]));
    assert_eq!(pool, json!(["telling 1100", "failed 1111", "best 1000"]));

    // Both roles reach the model in one update.
    let update = NOTES.take().updates.remove(1);
    assert_eq!((update.groups.len(), update.optimiser.clip), (2, [0.8, 1.28]));
    for (group, expected) in update.groups.iter().zip(advantages) {
        assert_to_four_decimals(&group.iter().map(|(_, advantage)| *advantage).collect(), &expected);
    }
}

#[test]
fn the_second_worked_example() {
    let old: Vec<String> = (0..10).map(|n| format!("old {n} 1100")).collect();
    let bogus: String = (0..9).map(|n| format!("\n+2: bogus {n}")).collect();
    let (episode, pool) = second_visit(
        &[(1, "base 1111")],
        &old.iter().map(|text| format!("+1: {text}\n")).collect::<String>(),
        [&format!("+2: 1100\n+2: 1000\n+2: 1111{bogus}"), "+3: best 1100\n+1: best 0100", "+1: 0110", "none"],
        [10; 4],
    );
    assert_to_four_decimals(&episode["scores"]["peers.rho"], &[0.2898, 0.5917, -0.0303, 0.0]);
    assert_to_four_decimals(&episode["rewards"]["rubric_reward"]["rewards"], &[-0.2109, 2.5917, 2.0, 0.0]);
    assert_to_four_decimals(&episode["rewards"]["answer_reward"]["rewards"], &[1.9375, 1.9167, 1.0833, 1.0833]);
    assert_eq!(episode["verdicts"]["peers.eligible"]["rubrics"].as_array().unwrap().len(), 2);
    assert_eq!(texts(&episode["pool_changes"]["memory"]["evicted"]), json!(old[..2]));
    assert_eq!(pool, json!([&old[2..], &["best 1100".into(), "best 0100".into()]].concat()));
}

#[test]
fn a_missing_term_counts_as_zero_and_the_others_are_not_scaled_up() {
    // The first answer scores 0.6 on the base rubric, 0.2 on the pool and 0.8 on the proposals.
    let base = [(3, "1000"), (2, "0000")];
    let (history, current) = ("+1: old 1000\n+4: old 0100", "+4: new 1000\n+1: new 0100");
    for (pool, proposal, expected) in [(history, current, 1.1), ("none", current, 1.0), (history, "none", 0.7)] {
        let (episode, _) = second_visit(&base, pool, [proposal; 4], [10; 4]);
        assert_to_four_decimals(&json!([episode["rewards"]["answer_reward"]["rewards"][0]]), &[expected]);
    }
}
