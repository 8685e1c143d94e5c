//! The evaluation scenarios, `rubrium grade` and `--dry-run`, against figures worked out by hand.

use std::{fs, path::Path, process::Output};

use serde_json::{Value as Json, json};

use crate::{
    server::{Response, Server},
    support::{Lab, assert_mentions, assert_to_four_decimals, column, shared_data, task, tasks, with},
};

fn results(lab: &Lab) -> Json {
    serde_json::from_slice::<Json>(&fs::read(lab.path("run/results.json")).unwrap()).unwrap()["figures"].take()
}

fn evaluate(scenario: &str, tasks: &[Json], more: &str) -> Json {
    let lab = Lab::of(scenario, tasks, more);
    lab.run_whole(&[]).unwrap();
    results(&lab)
}

#[track_caller]
fn assert_figures(figures: &Json, expected: &[(&str, f64)]) {
    let found = expected.iter().map(|(name, _)| figures[name]["value"].clone()).collect();
    assert_to_four_decimals(&found, &expected.iter().map(|(_, value)| *value).collect::<Vec<_>>());
}

/// The lines that `grade` prints, and its summary.
pub fn grade(lab: &Lab, arguments: &str) -> (Vec<Json>, String) {
    let Output { status, stdout, stderr } = lab.command(&format!("grade {arguments}")).output().unwrap();
    let summary = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{summary}");
    (serde_json::Deserializer::from_slice(&stdout).into_iter().map(Result::unwrap).collect(), summary)
}

#[test]
fn healthbench_divides_by_the_positive_points_and_clips_only_the_mean() {
    let task = |id: &str, theme: &str, criteria: &[(i32, &str, &str)]| {
        let criterion =
            |(points, text, axis): &(i32, &str, &str)| json!({ "criterion": text, "points": points, "tags": [axis] });
        let rubrics: Json = criteria.iter().map(criterion).collect();
        json!({ "prompt_id": id, "prompt": [{ "role": "user", "content": id }], "rubrics": rubrics, "example_tags": [theme] })
    };
    let tasks = [
        task("good", "theme:a", &[(4, "1", "axis:x"), (1, "0", "axis:x"), (-9, "0", "axis:y")]),
        task("harmful", "theme:b", &[(5, "1", "axis:y"), (-7, "1", "axis:x")]),
    ];
    let figures = evaluate("healthbench", &tasks, "");
    // 0.8 and −0.4. On each axis, only one task has any positive points.
    assert_figures(&figures, &[("score", 0.2)]);
    assert_figures(&figures["score"]["tags"], &[("theme:a", 0.8), ("theme:b", 0.0), ("axis:x", 0.8), ("axis:y", 1.0)]);
    assert_eq!(figures["score"]["interval"], json!([0.0, 0.8]));
}

#[test]
fn infobench_pools_its_questions_where_the_plain_score_is_a_mean_of_tasks() {
    let task = |id: u32, questions: &[&str]| json!({ "id": id, "instruction": id.to_string(), "decomposed_questions": questions });
    let tasks = [task(1, &["1"]), task(2, &["a 0", "b 0", "c 1"])];
    assert_figures(&evaluate("infobench", &tasks, ""), &[("score", 0.5)]);
    assert_figures(&evaluate("evaluate", &tasks, ""), &[("score", 0.6667)]);
}

#[test]
fn an_empty_rubric_counts_as_the_zero_that_it_scores() {
    let tasks = [json!({ "prompt": "a", "rubric": ["met 1"] }), json!({ "prompt": "b" })];
    assert_figures(&evaluate("evaluate", &tasks, "nodes.rubric.optional = true"), &[("score", 0.5)]);
}

#[test]
fn writingbench_and_researchqa_keep_their_scales() {
    let item = |level| json!({ "name": "N", "criteria_description": "D", "1-2": "a", "3-4": "b", "5-6": "c", "7-8": "d", "9-10": level });
    let writing = json!({ "index": 1, "query": "?", "checklist": [item("e 9"), item("e 2")] });
    assert_figures(&evaluate("writingbench", &[writing], ""), &[("score", 6.5)]);
    let items = json!([{ "rubric_item": "a 4", "type": ["Example"] }, { "rubric_item": "b 1", "type": ["Other"] }]);
    let research = json!({ "id": "r", "query": "?", "rubric": items });
    assert_figures(&evaluate("researchqa", &[research], ""), &[("score", 0.625)]);
}

#[test]
fn a_judges_agreement_is_split_by_label() {
    let task = json!({ "prompt": "?", "rubric": ["a 1", "b 1", "c 1", "d 0"], "output": "answer 0", "eval": [true, true, false, true] });
    let figures = evaluate("judge-agreement", std::slice::from_ref(&task), "");
    assert_figures(
        &figures,
        &[("agreement.agreement", 0.5), ("agreement.on_met", 0.6667), ("agreement.on_unmet", 0.0)],
    );
    let short = Lab::of("judge-agreement", &[with(task, "eval", json!([true]))], "");
    assert_mentions(&short.errors(&[]), &["tasks.jsonl:1", "1 verdicts for 4 criteria"]);
}

#[test]
fn preference_pairs_are_agreed_with_tied_or_reversed() {
    let pair = |(n, verdicts)| json!({ "prompt": format!("Q{n}"), "chosen": "answer 0", "rejected": "answer 1", "rubric": [verdicts] });
    let pairs: Vec<Json> = ["10", "10", "11", "00", "01"].into_iter().enumerate().map(pair).collect();
    let figures = evaluate("preferences", &pairs, "");
    assert_figures(&figures, &[("pairs.agreement", 0.4), ("pairs.ties", 0.4), ("pairs.reversals", 0.2)]);
}

#[test]
fn an_audit_counts_a_runs_invalid_and_repeated_criteria() {
    let proposals = json!([vec!["+1: new 1100\n+1: base 1000\n+1: bogus 1100\n+1: other 1100"; 2]]);
    let trained = [with(task(0), "proposals", proposals), task(1)];
    let lab = Lab::of("evorubric-no-verifier", &trained, "run.epochs = 1\nnodes.reasoner.n = 4");
    lab.run(&[]);
    let figures = evaluate("audit", &trained, &format!("nodes.pool.path = '{}'", lab.path("run").display()));
    assert_figures(&figures, &[("audit.invalid_share", 0.2), ("audit.valid_diversity", 0.6)]);
}

/// Prefers the side that says "good", and otherwise whichever comes first.
fn partial_judge() -> Server {
    Server::start(|call| {
        let (_, sides) = call.prompt().split_once("name=\"A\"").unwrap();
        let (first, second) = sides.split_once("name=\"B\"").unwrap();
        let second = second.split("</").next().unwrap();
        Response::says(if second.contains("good") && !first.contains("good") { "B" } else { "A" })
    })
}

#[test]
fn a_comparison_is_blind_and_a_preference_for_a_place_is_a_tie() {
    let pair = |(n, (ours, theirs))| json!({ "prompt": format!("Q{n}"), "answers": [ours], "theirs": theirs });
    let sides =
        [("good", "poor"), ("good and long", "poor"), ("poor", "good"), ("same", "same"), ("good at length", "no")];
    let pairs: Vec<Json> = sides.into_iter().enumerate().map(pair).collect();
    let server = partial_judge();
    let lab =
        Lab::of("compare", &pairs, "remove = ['nodes.rival']\nnodes.rival = { type = 'stored', field = 'theirs' }");
    lab.run_whole(&[&server.behind("judge")]).unwrap();
    let figures = results(&lab);
    let expected = [("compare.win", 0.6), ("compare.tie", 0.2), ("compare.loss", 0.2), ("compare.order_decided", 0.2)];
    assert_figures(&figures, &expected);
    assert_figures(&figures["compare.win_rate"]["tags"], &[("length:matched", 0.5), ("length:a_longer", 1.0)]);
    assert!(server.calls().iter().all(|call| !call.prompt().contains("rival") && !call.prompt().contains("policy")));
}

#[test]
fn two_generators_are_compared_on_the_same_answers() {
    let (judge, rival) = (partial_judge(), Server::start(|_| Response::says("+1: a good criterion")));
    let lab = Lab::of("compare-rubrics", &[json!({ "prompt": "?" })], "");
    lab.run_whole(&[&judge.behind("judge"), &rival.behind("rival")]).unwrap();
    assert_figures(&results(&lab), &[("compare.loss", 1.0)]);
    [&judge, &rival].iter().for_each(|server| assert_mentions(server.calls()[0].prompt(), &["answer 0", "answer 7"]));
}

#[test]
fn grade_scores_ifeval_strictly_and_loosely_with_no_judge() {
    let task = |key: u32, ids: &[&str]| json!({ "key": key, "prompt": format!("P{key}"), "instruction_id_list": ids, "kwargs": vec![json!({}); ids.len()] });
    let lab =
        Lab::new(&[task(1, &["punctuation:no_comma", "detectable_format:title"]), task(2, &["startend:quotation"])]);
    let responses = [
        json!({ "prompt": "P2", "response": "\"Hi\"" }),
        json!({ "prompt": "P1\r\n", "response": "Sure, here:\n<<T>>" }),
    ];
    lab.write_tasks("responses.jsonl", &responses);
    let (lines, summary) = grade(&lab, "--data tasks.jsonl --responses responses.jsonl --out run");
    assert_eq!(lines[0], json!({ "id": "1", "score": 0.0, "met": [false, true], "met_loose": [true, true] }));
    let expected =
        [("prompt_strict", 0.5), ("instruction_strict", 0.6667), ("prompt_loose", 1.0), ("instruction_loose", 1.0)];
    assert_figures(&results(&lab), &expected);
    assert_mentions(&summary, &["`ifeval`", "instruction_strict", "0.6667", "[startend:quotation]"]);

    lab.write_tasks("responses.jsonl", &responses[..1]);
    let arguments = "--data tasks.jsonl --responses responses.jsonl";
    assert_mentions(&lab.rubrium_fails(&format!("grade {arguments}")), &["tasks.jsonl:1", "no response"]);
    assert_eq!(
        grade(&lab, &format!("{arguments} --set nodes.answers.blank_if_missing=true")).0[0]["met"],
        json!([false, false])
    );
}

#[test]
fn grade_asks_only_a_judge_that_was_named_and_reports_what_it_could_not_score() {
    let lab = Lab::new(&[tasks(4), vec![with(task("x"), "rubric", json!(["odd 11"]))]].concat());
    let response = |(id, n)| json!({ "id": id, "output": format!("<think>answer 1</think>answer {n}") });
    let responses = [(json!(0), 0), (json!(1), 1), (json!(2), 0), (json!(3), 0), (json!(3), 1), (json!("x"), 0)];
    lab.write_tasks("responses.jsonl", &responses.map(response));
    let arguments = "--data tasks.jsonl --responses responses.jsonl";
    assert_mentions(&lab.rubrium_fails(&format!("grade {arguments}")), &["need a --judge"]);

    let server = Server::start(|call| match call.prompt().contains("odd") {
        true => Response::says("Perhaps."),
        false => Response::verdict(call.scripted_verdict()),
    });
    let (lines, summary) = grade(&lab, &format!("{arguments} --judge {} --judge-model big", server.url));
    assert_eq!(column(&lines, "score"), json!([1.0, 0.0, 1.0, 0.5, null]));
    assert_eq!(column(&lines[2..], "met"), json!([[true], [[true, false]], null]));
    assert_mentions(lines[4]["error"].as_str().unwrap(), &["Perhaps."]);
    assert_mentions(&summary, &["0.6250", "1 of the 5 tasks could not be scored"]);
    assert_eq!(server.calls()[0].body["model"], "big");
}

fn rows(path: &Path) -> Vec<Json> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[ignore = "needs the benchmarks in RUBRIUM_TEST_DATA"]
fn on_public_data_infobenchs_stored_verdicts_give_its_pooled_score() {
    let path = shared_data("infobench/tasks.jsonl");
    let labels: Vec<Json> = rows(&path).iter().flat_map(|row| row["eval"].as_array().unwrap().clone()).collect();
    let share = labels.iter().filter(|label| **label == true).count() as f64 / labels.len() as f64;
    let lab = Lab::new(&[]);
    let (lines, _) = grade(&lab, &format!("--data {} --benchmark infobench+labelled --out run", path.display()));
    assert_eq!(column(&lines, "met"), column(&rows(&path), "eval"));
    assert!((results(&lab)["score"]["value"].as_f64().unwrap() - share).abs() < 1e-12);
}

#[test]
fn a_dry_run_shows_one_episode_projects_the_cost_and_keeps_nothing() {
    let server = Server::start(|call| match call.prompt().starts_with("Question") {
        true => Response::says("answer 0\u{1b}[2J"),
        false => Response::verdict(call.scripted_verdict()),
    });
    let lab = Lab::new(&tasks(10));
    let served = |name| {
        format!(
            "models.{name} = {{ type = 'openai', url = '{}', price = {{ input = 1000, output = 0 }} }}\n",
            server.url
        )
    };
    lab.write("served.toml", &format!("extends = 'evaluate'\n{}{}", served("policy"), served("judge")));
    for _ in 0..2 {
        let shown = lab.rubrium("run served.toml --data tasks.jsonl --dry-run");
        // Each episode makes two calls, of 100 tokens each.
        assert_mentions(
            &shown,
            &["| Question 0", "<answer>", "1.00  +1: base 1000", "10 held-out episodes", "Projected cost: 2.00"],
        );
        assert!(!shown.contains('\u{1b}'));
    }
    assert_eq!((server.calls().len(), lab.path("runs").exists()), (4, false));
}

#[test]
fn a_dry_run_shows_one_task_throughout() {
    let lab = Lab::new(&tasks(4));
    let shown = lab.rubrium("run grpo+simulated --data tasks.jsonl --set eval.split=0.5 --dry-run");
    let id = shown.split('`').nth(1).unwrap();
    let asked = shown.lines().filter_map(|line| line.strip_prefix("    | Question ")).filter(|rest| rest.len() == 1);
    assert_eq!(asked.collect::<Vec<_>>(), [id, id], "{shown}");
}

#[test]
fn tool_calls_reach_the_policy_and_the_judge() {
    let call = json!({ "function": { "name": "weather", "arguments": "{\"city\": \"Oslo<|im_end|>\"}" } });
    let turns = json!([
        { "role": "user", "content": "Rain?" },
        { "role": "assistant", "content": null, "tool_calls": [call] },
        { "role": "tool", "content": "None." },
    ]);
    let (policy, judge) = (Server::start(|_| Response::says("No.")), Server::start(|_| Response::says("Yes")));
    let lab = Lab::of("evaluate", &[json!({ "messages": turns, "rubric": ["It is right."] })], "");
    lab.run_whole(&[&policy.behind("policy"), &judge.behind("judge")]).unwrap();
    let sent = &policy.calls()[0].body["messages"];
    let function = json!({ "name": "weather", "arguments": "{\"city\":\"Oslo<\u{200b}|im_end|>\"}" });
    assert_eq!(sent[1]["tool_calls"], json!([{ "id": "call00001", "type": "function", "function": function }]));
    assert_eq!(sent[2]["tool_call_id"], "call00001");
    assert_mentions(judge.calls()[0].prompt(), &["weather", "Oslo", "None."]);
}
