//! `rubrium judge-agreement`, and the labelled files that it reads.

use serde_json::{Value as Json, json};

use crate::{
    judges::believer,
    server::{Response, Server},
    support::{Lab, assert_mentions},
};

/// The first word of each cell in the row of this name.
fn row<'a>(table: &'a str, name: &str) -> Vec<&'a str> {
    let line = table.lines().find(|line| line.split(' ').next() == Some(name)).expect(table);
    line.split("  ").skip(1).filter_map(|cell| cell.split_whitespace().next()).collect()
}

#[test]
fn judges_are_compared_with_their_cost_and_the_fitted_threshold_mends_a_lenient_one() {
    let task = |n: usize| {
        let rubric = [format!("met {}", 96 + n), format!("unmet {}", 60 + 10 * n)];
        json!({ "prompt": format!("Question {n}"), "response": "answer 0", "rubric": rubric, "labels": [true, false] })
    };
    let lab = Lab::new(&[0, 1, 2, 3].map(task));
    let (lenient, blind) = (Server::start(believer), Server::start(|_| Response::verdict(false)));
    let scenario =
        format!("extends = 'grpo'\n{}\nmodels.judge.price = {{ input = 2, output = 30 }}", blind.behind("blind"));
    lab.write("mine.toml", &scenario);
    let command = format!("judge-agreement --data tasks.jsonl --scenario mine.toml --judge {}", lenient.url);
    let table = lab.rubrium(&format!("{command} --judge blind --out out"));
    assert_mentions(&table, &["2: mine.toml, with blind"]);
    assert_eq!(row(&table, "balanced_accuracy"), ["0.500", "0.500"]);
    assert_eq!(row(&table, "f1"), ["0.667", "0.000"]);
    assert_eq!(row(&table, "auc"), ["1.000"]);
    assert_eq!((row(&table, "cost"), row(&table, "prompt_tokens")), (vec!["0.0040", "0.0000"], vec!["800"; 2]));
    assert_eq!(row(&table, "threshold"), ["0.9300"]);
    // The even tasks' threshold is 0.88, which is too low for one of the odd ones.
    assert_eq!(row(&table, "balanced_at_threshold"), ["0.875"]);
    assert!(lab.path("out/2/results.json").is_file());

    let table = lab.rubrium(&format!("{command} --set nodes.grader.threshold=0.93"));
    assert_eq!((row(&table, "balanced_accuracy"), row(&table, "kappa")), (vec!["1.000"], vec!["1.000"]));
    assert_mentions(&lab.rubrium_fails(&format!("{command} --node score")), &["`score` is no grader"]);
}

#[test]
fn the_prompts_are_the_very_ones_that_the_scenario_sends() {
    let rubric = ["It says that the sky is blue because air scatters short waves more than long ones.", "It is brief."];
    let task = json!({ "prompt": "Why?", "response": "answer 1", "rubric": rubric, "labels": [true, false] });
    let more = "nodes = { reasoner.n = 2, grader = { guidance = 'Be strict.', levels = 3, layout = 'rubric_first' } }";
    let (lab, server) = (Lab::of("grpo+fast", &[task], more), Server::start(|_| Response::says("2")));
    lab.run(&[&server.behind("judge")]);
    let trained = server.calls();
    lab.write("mine.toml", &format!("extends = 'grpo+fast'\n{more}\n{}", server.behind("judge")));
    lab.rubrium("judge-agreement --data tasks.jsonl --scenario mine.toml");
    let vetted = server.calls().split_off(trained.len());
    assert!(vetted.len() == 2 && vetted.iter().all(|call| trained.iter().any(|sent| sent.body == call.body)));
    assert_mentions(vetted[0].prompt(), &["Be strict.", "2. It is brief."]);
}

#[test]
fn healthbenchs_results_and_meta_evaluation_are_read_as_they_are_saved() {
    let server = Server::start(|call| Response::verdict(call.prompt().contains("Sees a doctor")));
    let prompt = json!([{ "role": "user", "content": "My chest hurts." }]);
    let item = |text: &str, points: i32, met: bool| json!({ "criterion": text, "points": points, "tags": [], "criteria_met": met, "explanation": "" });
    let graded = |id: &str| {
        json!({
            "score": 0.5, "usage": {}, "rubric_items": [item("Sees a doctor", 5, true), item("Panics", -3, id == "a")],
            "prompt": prompt, "completion": [{ "content": "Go now.", "role": "assistant" }], "prompt_id": id, "completion_id": id,
        })
    };
    let results = json!({
        "score": 0.5, "metrics": { "overall_score": 0.5 }, "htmls": ["<p>\n\"example_level_metadata\": [\n"], "convos": [prompt],
        "metadata": { "example_level_metadata": [graded("a"), graded("b")] },
    });
    let rated = |rubric: &str, labels: Json| json!({ "prompt": prompt, "prompt_id": "a", "completion": "Go now.", "completion_id": "c", "rubric": rubric, "binary_labels": labels });
    let lab = Lab::new(&[
        rated("Sees a doctor, and:\n- soon\n- calmly", json!([true, true, false, true])),
        rated("Panics", json!([true, false])),
    ]);
    lab.write("allresults.json", &serde_json::to_string_pretty(&results).unwrap());
    let table = |file: &str| lab.rubrium(&format!("judge-agreement --data {file} --judge {}", server.url));
    assert_eq!(row(&table("allresults.json"), "agreement"), ["0.750"]);
    assert_eq!(row(&table("tasks.jsonl"), "agreement"), ["0.625"]);
    assert!(server.calls().iter().any(|call| call.prompt().contains("and:\n- soon\n- calmly")));
    let scored = lab.rubrium("grade --data allresults.json --benchmark healthbench+labelled");
    assert_mentions(&scored, &[r#""id":"a","score":0.4"#, r#""id":"b","score":1.0"#]);
}
