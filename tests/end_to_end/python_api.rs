//! `import rubrium`. The Python side is in `tests/python`.

use std::{path::Path, process::Command, thread};

use serde_json::{Value as Json, json};

use crate::{
    evaluation::grade,
    serve::{Service, graded_tasks, judge},
    server::{Response, Server},
    support::Lab,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// With the checkout's package and binary.
fn python(interpreter: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.env("PYTHONPATH", format!("{ROOT}/python")).env("RUBRIUM", env!("CARGO_BIN_EXE_rubrium"));
    command
}

/// Returns the lines of JSON that it prints.
fn run(command: &mut Command, lab: &Lab, script: &str, arguments: &[&str]) -> Vec<Json> {
    command.arg(Path::new(ROOT).join("tests/python").join(script)).args(arguments);
    let output = command.current_dir(lab.path("")).env("XDG_CACHE_HOME", lab.path("cache")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn api(lab: &Lab, arguments: &[&str]) -> Vec<Json> {
    run(&mut python("python3"), lab, "api.py", arguments)
}

#[test]
fn python_http_and_grade_give_identical_scores() {
    let (lab, judge) = (graded_tasks(), judge());
    let arguments = format!("--data tasks.jsonl --judge {} --set models.judge.cache=false", judge.url);
    let (service, by_python) = (Service::start(&lab, &arguments, ""), api(&lab, &["grades", &judge.url]));
    let ask = |task: &Json| service.ok("score", json!({ "task": task, "responses": task["responses"] }));
    assert_eq!(by_python, Vec::from_iter(lab.lines("tasks.jsonl").iter().map(ask)));
    assert_eq!(api(&lab, &["over_http", &service.url]), [by_python[0]["rewards"].clone()]);
    let scores = |lines: &[Json]| Vec::from_iter(lines.iter().map(|line| line["score"].as_f64().unwrap()));
    assert_eq!(scores(&by_python), scores(&grade(&lab, &arguments).0));
}

#[test]
fn a_reward_outlives_ctrl_c_and_tells_of_each_failure() {
    let judge = Server::start(|call| {
        while call.prompt().contains("slow") {
            thread::park();
        }
        if call.prompt().contains("broken") { Response::error(500, "overloaded") } else { Response::verdict(true) }
    });
    api(&Lab::new(&[]), &["failures", &judge.url]);
}

#[test]
fn runs_and_sweeps_call_back_and_read_as_tables() {
    api(&Lab::new(&[]), &["runs"]);
}

/// Returns the version of torch that it had.
#[cfg(feature = "torch")]
fn trl_resumes_with_its_pools(command: impl Fn() -> Command) -> Json {
    use crate::serve::{EVOLVING, proposer};
    let rubric = [json!({ "text": "It is short.", "check": "max_characters(14)", "weight": 1 })];
    let task = |text| json!({ "prompt": [{ "role": "user", "content": text }], "rubric": rubric });
    let (lab, proposer, model) =
        (Lab::new(&["One", "Two", "Three"].map(task)), proposer(), crate::reference::fixture("llama"));
    lab.write("scenario.toml", EVOLVING);
    let train = |steps| run(&mut command(), &lab, "with_trl.py", &[&model, &proposer.url, steps]).pop().unwrap();
    let (first, second) = (train("2"), train("3"));
    let saved: Json =
        serde_json::from_slice(&std::fs::read(lab.path("out/checkpoint-2/trainer_state.json")).unwrap()).unwrap();
    let criteria = first["ended"]["pool"].as_object().unwrap().values().map(|pool| pool.as_array().unwrap().len());
    assert!(first["began"] == json!({}) && criteria.sum::<usize>() >= 3, "{first}");
    assert_eq!([&saved["stateful_callbacks"]["rubrium/scenario"], &second["began"]], [&first["ended"]; 2]);
    // Two proposals for each of three groups, in each of three steps.
    assert_eq!(proposer.calls().len(), 18);
    assert!(second["gradients"].as_array().unwrap().iter().all(|norm| norm.as_f64().unwrap() > 0.0));
    second["torch"].clone()
}

#[cfg(feature = "torch")]
#[test]
fn trl_trains_on_an_evolving_reward_and_resumes_with_its_pools() {
    trl_resumes_with_its_pools(|| python(&format!("{ROOT}/.venv/bin/python")));
}

#[cfg(feature = "torch")]
#[test]
#[ignore = "needs the small wheel"]
fn the_small_wheel_serves_trl_beside_another_torch_on_one_rank_and_on_two() {
    let installed = |arguments: &str| {
        let mut command = Command::new(format!("{ROOT}/.venv/other/bin/python"));
        command.args(arguments.split_whitespace()).env_remove("LD_LIBRARY_PATH");
        command
    };
    for launcher in ["", "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"] {
        let torch = trl_resumes_with_its_pools(|| installed(launcher));
        println!("torch {torch}");
        assert!(!torch.as_str().unwrap().starts_with("2.11."));
    }
}
