//! Verdicts' probabilities, soft rewards, votes, panels, examples and the overlay `fast`.

use std::collections::HashSet;

use serde_json::{Value as Json, json};

use crate::{
    evaluation::grade,
    server::{Call, Response, Server},
    support::{Lab, assert_mentions, assert_to_four_decimals, column, texts, with},
};

/// A criterion ends with its probability for each answer, in hundredths, as in `close 49,51`.
pub fn believer(call: &Call) -> Response {
    let answer: usize = call.prompt().split_once("<answer>\nanswer ").unwrap().1[..1].parse().unwrap();
    let line = call.prompt().lines().rfind(|line| line.starts_with("Question")).unwrap();
    let hundredths: f64 = line.rsplit(' ').next().unwrap().split(',').nth(answer).unwrap().parse().unwrap();
    Response::believes(hundredths / 100.0)
}

fn task(rubric: Json) -> Json {
    json!({ "id": "a", "prompt": "Question", "rubric": rubric, "responses": ["answer 0", "answer 1"] })
}

/// `grade`'s line for the lab's first task, and what it says beside.
fn graded(lab: &Lab, server: &Server, more: &str) -> (Json, String) {
    let (mut lines, said) =
        grade(lab, &format!("--data tasks.jsonl --judge {} --set models.judge.cache=false {more}", server.url));
    (lines.remove(0), said)
}

#[test]
fn grade_gives_p_like_met_and_a_threshold_moves_the_verdicts() {
    let rubric = json!(["wide 90,30", { "check": "max_words(5)", "weight": 1 }, "high 80,95"]);
    let (lab, server) = (Lab::new(&[task(rubric)]), Server::start(believer));
    let (line, _) = graded(&lab, &server, "");
    assert_eq!(
        (&line["met"], &line["p"][1]),
        (&json!([[true, false], [true, true], [true, true]]), &json!([null, null]))
    );
    assert_to_four_decimals(&line["p"][0], &[0.9, 0.3]);
    assert_to_four_decimals(
        &json!([line["score"], graded(&lab, &server, "--benchmark evaluate+soft").0["score"]]),
        &[0.8333, 0.825],
    );
    let (strict, _) = graded(&lab, &server, "--set nodes.grader.threshold=0.85");
    assert_eq!((&strict["met"], &strict["p"]), (&json!([[true, false], [true, true], [false, true]]), &line["p"]));
}

#[test]
fn a_server_that_refuses_log_probabilities_still_judges_and_soft_says_so() {
    for (status, words) in [(400, "Logprobs is not enabled for this model"), (403, "You may not request logprobs")] {
        let server = Server::start(move |call| match call.body.get("logprobs").or(call.body.get("top_logprobs")) {
            Some(_) => Response::error(status, words),
            None => Response::verdict(true),
        });
        let (line, said) = graded(&Lab::new(&[task(json!(["any"]))]), &server, "--benchmark evaluate+soft");
        assert_eq!(line, json!({ "id": "a", "score": 1.0, "met": [[true, true]] }));
        assert_mentions(&said, &["`judge` gives no probabilities"]);
    }
}

#[test]
fn a_reply_that_its_log_probabilities_make_too_long_is_asked_for_without_them() {
    let server = Server::start(|call| match call.body.get("logprobs") {
        Some(_) => Response::says(" ".repeat(17 << 20)),
        None => Response::verdict(true),
    });
    assert_eq!(graded(&Lab::new(&[task(json!(["any"]))]), &server, "").0["met"], json!([[true, true]]));
}

#[test]
fn under_soft_noise_neither_varies_nor_pays_and_evaluation_keeps_to_the_verdicts() {
    let rubric = json!(["close 49,51", "sure 90,98", "yes 55,95", "split 20,70"]);
    let nodes = r#"
        eval = { data = "held-out.jsonl", n = 2 }
        stores = { varying.capacity = 9, mastered.capacity = 9 }
        [nodes]
        reasoner.n = 2
        varies = { type = "select", keep = "varies", inputs.verdicts = "grader" }
        done = { type = "select", keep = "mastered", inputs.verdicts = "grader" }
        a = { type = "remember", store = "varying", inputs.add = "varies.kept" }
        b = { type = "remember", store = "mastered", inputs.add = "done.kept" }
        all = { type = "score", all = true, inputs.verdicts = "grader" }
        own = { type = "python", path = "own.py", function = "f", models = ["judge"], inputs = { answers = "reasoner", verdicts = "grader" } }
        reward.inputs = { all = "all", own = "own" }
    "#;
    let (lab, server) = (Lab::of("grpo+soft", &[task(rubric.clone())], nodes), Server::start(believer));
    lab.write_tasks("held-out.jsonl", &[json!({ "prompt": "Another", "rubric": rubric })]);
    let asked = r"<answer>\nanswer 0\nQuestion 35";
    lab.write(
        "own.py",
        &format!("def f(episode, answers, verdicts): return [verdicts[0].p[3][0], episode.model().p('{asked}')]"),
    );
    lab.run(&[&server.behind("judge")]);
    let episode = &lab.episodes()[0];
    assert_eq!(texts(&episode["rubrics"]["varies.kept"][0]["criteria"]), json!(["yes 55,95", "split 20,70"]));
    assert_eq!(texts(&episode["rubrics"]["done.kept"][0]["criteria"]), json!(["sure 90,98"]));
    // 0.5 and 0.94 for both, and then each one's own.
    assert_to_four_decimals(&episode["rewards"]["reward"]["rewards"], &[0.5475, 0.7725]);
    assert_eq!(episode["scores"]["all"], json!([0.0, 1.0]));
    assert_to_four_decimals(&episode["scores"]["own"], &[0.2, 0.35]);
    assert_eq!(lab.metrics()[0]["eval/score"], 0.75);
}

#[test]
fn votes_are_drawn_apart_and_a_panel_is_outvoted() {
    let lab = Lab::new(&[with(task(json!(["any"])), "responses", json!(["answer 0"]))]);
    let server = Server::start(|call| Response::verdict(call.number < 3));
    let (line, _) = graded(&lab, &server, "--set nodes.grader.votes=5");
    assert_eq!((&line["met"], &line["p"]), (&json!([true]), &json!([0.6])));
    let calls = server.calls();
    assert!(calls.iter().all(|call| call.body["temperature"] == 1.0));
    assert_eq!(calls.iter().map(|call| call.body["seed"].as_u64().unwrap()).collect::<HashSet<_>>().len(), 5);

    let [lenient, b, c] = [0.9, 0.2, 0.4].map(|p| Server::start(move |_| Response::believes(p)));
    let panel = |last: &Server| {
        lab.write(
            "panel.toml",
            &format!("extends = 'evaluate'\nnodes.grader.panel = ['b', 'c']\n{}\n{}", b.behind("b"), last.behind("c")),
        );
        graded(&lab, &lenient, "--benchmark panel.toml --set run.max_dropped=1").0
    };
    let line = panel(&c);
    assert_eq!(line["met"], json!([false]));
    assert_to_four_decimals(&line["p"], &[0.5]);

    let wrong = [
        "votes=0",
        "threshold=1",
        "panel=['nobody']",
        "examples=[{question='',answer='',criterion='',verdict='Maybe'}]",
    ];
    let wrong = wrong.map(|setting| format!("nodes.grade_base.{setting}"));
    let errors = lab.errors(&wrong.each_ref().map(String::as_str));
    assert_mentions(
        &errors,
        &["from 1 to 64", "above 0 and below 1", "`nobody`", "`examples[0]`", "`Maybe` is none of"],
    );
    assert_mentions(&lab.errors(&["nodes.grade_base={votes=3, temperature=0}"]), &["all `votes` would be the same"]);
}

#[test]
fn a_judges_temperature_is_its_verdicts_unless_it_also_writes() {
    let temperatures = |more: &[&str]| {
        let server = Server::start(|_| Response::verdict(true));
        let lab = Lab::of("grpo", &[task(json!(["any"]))], "nodes.reasoner.n = 2");
        lab.run(&[&[&*server.behind("judge"), "models.judge.sampling.temperature=0.6"], more].concat());
        let verdicts = server.calls().into_iter().filter(|call| call.prompt().ends_with("Reply Yes or No."));
        verdicts.map(|call| call.body["temperature"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(temperatures(&[]), [0.6; 2]);
    assert_eq!(temperatures(&["nodes.grader.temperature=0.3"]), [0.3; 2]);
    let writer = [
        "nodes.other={type='reasoner', model='judge', n=1}",
        "nodes.keep={type='write', to='a.jsonl', inputs.samples='other'}",
    ];
    assert_eq!(temperatures(&writer), [0.0; 2]);
}

#[test]
fn examples_come_first_as_the_judge_would_be_asked_them() {
    let (lab, server) =
        (Lab::new(&[task(json!(["It is kind."]))]), Server::start(|_| Response::says(r#"{"verdict": "No"}"#)));
    let example = r#"{ question = "Greet {{ me }}.", answer = "Go away.", criterion = "It is kind.", verdict = false, reason = "Rude." }"#;
    lab.write("shots.toml", &format!("extends = 'healthbench'\nnodes.grader.examples = [{example}]"));
    assert_eq!(graded(&lab, &server, "--benchmark shots.toml").0["met"], json!([[false, false]]));
    let call = server.calls().into_iter().find(|call| call.prompt().contains("answer 0")).unwrap();
    let turns = call.body["messages"].as_array().unwrap();
    assert_eq!(column(turns, "role"), json!(["user", "assistant", "user"]));
    assert_eq!(
        turns[0]["content"],
        call.prompt().replace("\nQuestion\n", "\nGreet {{ me }}.\n").replace("answer 0", "Go away.")
    );
    assert_eq!(turns[1]["content"], r#"{"reasoning": "Rude.", "verdict": "No"}"#);
    assert_mentions(call.prompt(), &["need not have all of those"]);
}

#[test]
fn each_benchmarks_judge_is_told_what_its_own_is() {
    let prompt = |row: Json, reply: &'static str| {
        let server = Server::start(move |_| Response::says(reply));
        graded(&Lab::new(&[with(row, "output", "A title".into())]), &server, "");
        server.calls()[0].prompt().to_owned()
    };
    let shown = prompt(
        json!({ "instruction": "Name it.", "input": "A post", "decomposed_questions": ["Is it a title?"] }),
        "Yes",
    );
    assert!(shown.contains("A post") && shown.contains("Is it a title?") && !shown.contains("Name it."), "{shown}");
    let shown = prompt(json!({ "query": "Why?", "rubric": [{ "rubric_item": "Does it say why?" }] }), "Barely");
    assert_mentions(&shown, &["Not at all: ", "Barely: ", "Moderately: ", "Mostly: ", "Completely: "]);
}

/// What a server that caches every prefix would have to compute, in bytes.
fn uncached(calls: &[Call]) -> usize {
    let mut prompts: Vec<&str> = calls.iter().map(Call::prompt).chain([""]).collect();
    prompts.sort_unstable();
    prompts.array_windows().map(|[a, b]| b.len() - a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()).sum()
}

#[test]
fn each_layout_shares_more_and_none_shows_a_proposal_beside_the_rubric() {
    let long = |n: usize| format!("Point {n} {}is made.", "of the many that a good answer needs ".repeat(5));
    let row =
        with(task(json!((0..40).map(long).collect::<Vec<_>>())), "proposals", json!([[format!("+2: {}", long(99))]]));
    let calls = |scenario: &str, more: &str| {
        let server = Server::start(|_| Response::verdict(true));
        Lab::of(scenario, std::slice::from_ref(&row), more).run(&[&server.behind("judge"), "run.epochs=1"]);
        server.calls()
    };
    let listed = "defaults.grader.layout = 'rubric_first'\n";
    let [plain, fast, listing] = [calls("grpo", ""), calls("grpo+fast", ""), calls("grpo+fast", listed)];
    assert_eq!([plain.len(), fast.len(), listing.len()], [320; 3]);
    let bytes = [&plain, &fast, &listing].map(|calls| uncached(calls));
    assert!(bytes[1] + 12 * 320 < bytes[0] && 2 * bytes[2] < bytes[0], "{bytes:?}");
    let last = listing
        .iter()
        .map(Call::prompt)
        .find(|prompt| prompt.ends_with("question 8. Point 39 of the many that a good answer needs..."));
    assert!(last.unwrap().contains(&long(39)) && !last.unwrap().contains(&long(31)), "a list has at most 32");

    let merged = r#"[nodes]
        generator = { type = "rubric_generator", model = "policy", n = 1 }
        all = { type = "merge", inputs = { base = "rubric", new = "generator" } }
        grader.inputs.rubrics = "all""#;
    let calls = calls("grpo", &format!("{listed}{merged}"));
    let proposed: Vec<&str> = calls.iter().map(Call::prompt).filter(|prompt| prompt.contains("Point 99")).collect();
    assert!(proposed.len() == 8 && proposed.iter().all(|prompt| prompt.matches("Point").count() == 1), "{proposed:?}");
}

#[test]
fn defaults_reach_each_table_of_their_type_in_every_phase_but_yield_to_its_own() {
    let lab = Lab::new(&[]);
    lab.write(
        "scenario.toml",
        "extends = 'evorubric+soft+fast'\nnodes.grade_new.soft = false\nmodels.judge.type = 'simulated'",
    );
    let table = lab.resolve(&[]).unwrap().table;
    assert_eq!(
        column(["grade_base", "grade_new", "verifier"].map(|name| &table["nodes"][name]), "soft"),
        json!([true, false, null])
    );
    assert_eq!(column(["initial", "judge"].map(|name| &table["models"][name]), "int8"), json!([true, null]));
    assert_mentions(&lab.errors(&["defaults.gradr.soft=true"]), &["defaults.gradr", "`grader`"]);

    lab.write("scenario.toml", "extends = 'grounded-rubrics+soft'");
    let phases = lab.resolve(&[]).unwrap().phases(&lab.path("run"), &lab.registry).unwrap();
    assert_eq!(phases.last().unwrap().resolved.table["nodes"]["grader"]["soft"], true);
}
