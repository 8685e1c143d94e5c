//! Tools and environments written in Python, and what goes wrong with them.

use serde_json::{Value as Json, json};

use super::{call, lab, prompts, results, task};
use crate::{
    scripted::NOTES,
    support::{assert_mentions, column, with},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const TOOLS: &str = r#"
import asyncio, ctypes, os, sys, threading, time

everyone = threading.Barrier(8, timeout=20)

def echo(text: str) -> str:
    """Says it back."""
    time.sleep(0.2)
    return text

async def halve(number: int) -> float:
    """Fails on 0."""
    await asyncio.sleep(0.01)
    return number / 2 if number else sys.exit("no zeros")

def meet() -> bool:
    """Returns only once eight calls are in flight."""
    return everyone.wait() >= 0

def where() -> str:
    """Names its thread."""
    return threading.current_thread().name

def misbehave(how: str) -> str:
    """Does as it is told."""
    if how == "crash":
        os._exit(1)
    if how == "hang":
        ctypes.PyDLL(None).sleep(3600)  # with the GIL held
    return "x" * int(how)

def secret() -> str:
    """No scenario names it."""
    return "leaked"
"#;

fn python(tasks: &[Json], more: &str) -> crate::support::Lab {
    let functions = "['echo', 'halve', 'meet', 'where', 'misbehave']";
    let lab =
        lab(tasks, &format!("tools.own = {{ type = 'python', path = 'own.py', functions = {functions} }}\n{more}"));
    lab.write("own.py", TOOLS);
    lab
}

#[test]
fn an_environment_class_written_for_trl_has_an_instance_for_each_conversation_and_its_own_reward() {
    let add = |amount: i32| call("add", json!({ "amount": amount }));
    let says = json!([[add(2), add(3), "Done."], [[add(1), add(1)], "Done?"]]);
    let tools = format!(
        "tools.counter = {{ type = 'python', path = '{ROOT}/examples/tools/counter.py', environment = 'Counter' }}"
    );
    let lab = lab(&[with(task("a", says), "target", 5.into())], &tools);
    lab.run(&["nodes.reward={formula='own', inputs.own='reasoner.reward'}", "run.epochs=2"]);
    for episode in lab.episodes() {
        assert_eq!([0, 1].map(|n| results(&episode["answers"][n])), [json!(["2", "5"]), json!(["1", "2"])]);
        assert_eq!(episode["rewards"]["reward"]["rewards"], json!([1.0, 0.0]));
    }
    assert_eq!(prompts("reasoner")[0], "user: Question a. The target is 5.");
    assert_eq!(column(NOTES.take().tools.iter().map(|tool| &tool["function"]), "name"), json!(["add"]));
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs transformers")]
fn functions_are_described_as_transformers_describes_them() {
    let (path, names) = (format!("{ROOT}/tests/reference/tools.py"), ["weather", "total", "now"]);
    let tools = format!("tools.own = {{ type = 'python', path = '{path}', functions = {names:?} }}");
    lab(&[task("a", json!([["No."]]))], &tools).run(&[]);
    let expected: Json = crate::reference::ask("tool_schemas", json!({ "names": names }));
    assert_eq!(json!(NOTES.take().tools).to_string(), expected.to_string());
}

#[test]
fn a_models_mistakes_and_a_tools_exceptions_are_text_for_the_model_and_are_counted() {
    let halve = |number: Json| call("halve", json!({ "number": number }));
    let mistaken =
        json!([halve(0.into()), call("secret", json!({})), { "malformed": "no JSON" }, call("echo", json!({})), "4"]);
    let says = json!([mistaken, [halve(8.into()), halve(4.into()), halve(2.into()), halve(1.into()), halve(6.into())]]);
    let checks = ["calls(\"halve\")", "min_calls(5)", "max_calls(4)", "max_turns(4)", "failed_call", "includes(\"4\")"];
    let rubric = Json::from_iter(checks.map(|check| json!({ "text": check, "weight": 1, "check": check })));
    let graded = r#"
        extends = "base.toml"
        [nodes]
        rubric.type = "task_rubric"
        grader = { type = "grader", inputs = { answers = "reasoner", rubrics = "rubric" } }
        score = { type = "score", inputs.verdicts = "grader" }
    "#;
    let lab = python(&[with(task("a", says), "rubric", rubric)], "max_calls = 4");
    std::fs::rename(lab.path("scenario.toml"), lab.path("base.toml")).unwrap();
    lab.write("scenario.toml", graded);
    lab.run(&["nodes.reward={formula='10*samples.tool_calls + samples.tool_errors + 0*score', inputs.score='score'}"]);

    let episode = lab.episodes().remove(0);
    let told = results(&episode["answers"][0]).to_string();
    assert_mentions(&told, &["no zeros", "no such tool", "malformed: no JSON", "missing 1 required"]);
    assert!(!told.contains("leaked") && prompts("reasoner").iter().any(|prompt| prompt.contains("missing 1 required")));
    let over = r#"{"error":"no more calls are allowed"}"#;
    assert_eq!(results(&episode["answers"][1]), json!(["4.0", "2.0", "1.0", "0.5", over]));
    assert_eq!(column(episode["answers"].as_array().unwrap(), "truncated"), json!([false, true]));
    assert_eq!(episode["rewards"]["reward"]["rewards"], json!([44.0, 51.0]));
    // The second has a 4 only from its tool, which meets no check of the answer.
    let met = json!([[0.0, 1.0], [0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0], [1.0, 0.0]]);
    assert_eq!(episode["verdicts"]["grader"]["rubrics"][0]["met"], met);
    let metrics = lab.metrics().remove(0);
    let shares = ["tool_error_share", "malformed_call_share"].map(|name| metrics[format!("reasoner/{name}")].as_f64());
    assert_eq!(shares.map(|share| (share.unwrap() * 9.0).round()), [5.0, 1.0]);
}

#[test]
fn calls_wait_side_by_side_unless_the_scenario_wants_them_on_one_thread() {
    let tasks = |tool| ["a", "b", "c", "d"].map(|id| task(id, json!([[call(tool, json!({})), "Done."]])));
    for (tool, settings, expected) in
        [("meet", &[][..], "True"), ("where", &["nodes.reasoner.tools.own.concurrency=1"], "MainThread")]
    {
        let lab = python(&tasks(tool), "");
        lab.run(settings);
        let answers = Vec::from_iter(lab.episodes().iter().flat_map(|one| one["answers"].as_array().unwrap().clone()));
        assert_eq!(Vec::from_iter(answers.iter().map(results)), vec![json!([expected]); 8]);
    }
}

/// Three bystanders call `tool` while a fourth episode's call misbehaves, and they all go on to the next step.
pub fn assert_only_its_own_episode_is_lost(
    lab: &crate::support::Lab,
    tool: &Json,
    result: &str,
    ways: &[(&str, &str)],
) {
    for (how, detail) in ways {
        let bad = task("bad", json!([[call("misbehave", json!({ "how": how })), "Done."]]));
        let good = ["a", "b", "c"].map(|id| task(id, json!([[tool, tool, "Done."]])));
        lab.write_tasks("tasks.jsonl", &[&good[..], &[bad]].concat());
        lab.run_in(how, &["nodes.reasoner.tools.own={timeout=3, max_characters=5}", "run.epochs=2"]).unwrap();
        for episode in lab.lines(&format!("{how}/episodes.jsonl")) {
            match (episode["task"] == "bad", episode["dropped"].is_object()) {
                (false, _) => assert_eq!(results(&episode["answers"][1]), json!([result, result]), "{how}"),
                (true, true) => assert_mentions(&episode["dropped"].to_string(), &["tool_failed", detail]),
                (true, false) => assert_eq!(results(&episode["answers"][0]), json!([detail]), "{how}"),
            }
        }
    }
}

#[test]
fn a_tool_that_crashes_hangs_or_returns_megabytes_costs_at_most_its_own_episode() {
    let ways =
        [("crash", "exited with status 1"), ("hang", "past its `timeout`"), ("50000000", "xxxxx\n[The rest was cut.]")];
    assert_only_its_own_episode_is_lost(&python(&[], ""), &call("echo", json!({ "text": "Hi" })), "Hi", &ways);
}

#[test]
fn a_file_that_does_not_fit_is_refused_before_the_run_and_an_edited_one_on_resuming() {
    let lab = python(&[task("a", json!([["No."]]))], "");
    assert_mentions(
        &lab.errors(&["nodes.reasoner.tools.own.functions=['eco']"]),
        &["tools.own", "did you mean `echo`"],
    );
    lab.run(&[]);
    lab.write("own.py", &TOOLS.replace("text: str", "text"));
    assert_mentions(&lab.errors(&[]), &["`echo` needs a type hint for `text`"]);
    lab.write("own.py", &format!("{TOOLS}# Edited"));
    assert_mentions(&format!("{:#}", lab.run_in("run", &["run.epochs=2"]).err().unwrap()), &["own.py"]);
}

#[test]
fn python_checks_and_trls_reward_functions_read_the_turns() {
    let row = task("a", json!([[call("echo", json!({ "text": "Hi" })), "Done."], ["No."]]));
    let lab =
        python(&[with(row, "rubric", json!([{ "text": "It calls.", "weight": 1, "check": "uses(\"echo\")" }]))], "");
    let source = r#"
def uses(answer, name, *, turns):
    return any(call["name"] == name for turn in turns for call in turn["calls"])

def length(completions, **row):
    assert completions[0][0]["tool_calls"][0]["function"] == {"name": "echo", "arguments": {"text": "Hi"}}
    assert completions[0][1] == {"role": "tool", "name": "echo", "content": "Hi"}
    return [len(messages) for messages in completions]
"#;
    lab.write("read.py", source);
    let path = lab.path("read.py").display().to_string();
    lab.run(&[
        "nodes.rubric.type='task_rubric'",
        &format!("nodes.grader={{type='grader', python={{path='{path}', functions=['uses']}}, inputs={{answers='reasoner', rubrics='rubric'}}}}"),
        "nodes.score={type='score', inputs.verdicts='grader'}",
        &format!("nodes.length={{type='trl_reward', path='{path}', function='length', inputs.answers='reasoner'}}"),
        "nodes.reward={formula='10*score + length', inputs={score='score', length='length'}}",
    ]);
    assert_eq!(lab.episodes()[0]["rewards"]["reward"]["rewards"], json!([13.0, 1.0]));
}
