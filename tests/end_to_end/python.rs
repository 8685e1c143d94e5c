//! Roles and checks written in Python.

mod examples;
mod failures;

use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, task, tasks, texts, with},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The function `f` scores two answers.
const SCENARIO: &str = r#"
run = { data = "tasks.jsonl", epochs = 1, batch = 64, max_dropped = 0.9 }
models = { policy.type = "scripted", judge.type = "scripted" }

[nodes]
reasoner = { type = "reasoner", model = "policy", n = 2 }
own = { type = "python", path = "own.py", function = "f", inputs.answers = "reasoner" }
reward = { type = "reward", formula = "own", inputs = { samples = "reasoner", own = "own" } }
learner = { type = "learner", inputs.answers = "reward" }
"#;

fn lab(tasks: &[Json], source: &str) -> Lab {
    let lab = Lab::new(tasks);
    lab.write("scenario.toml", SCENARIO);
    lab.write("own.py", &format!("import asyncio, os, re, subprocess, sys, time\nimport rubrium\n{source}\n"));
    lab
}

/// By task id: its scores, or why it was dropped.
fn outcomes(lab: &Lab) -> Json {
    let outcome = |episode: Json| {
        let outcome = episode.get("dropped").map_or(&episode["scores"]["own"], |dropped| &dropped["cause"]);
        (episode["task"].as_str().unwrap().to_owned(), outcome.clone())
    };
    lab.episodes().into_iter().map(outcome).collect()
}

fn failure(lab: &Lab, settings: &[&str]) -> String {
    format!("{:#}", lab.run_in("failed", settings).unwrap_err())
}

#[test]
fn each_kind_of_value_goes_there_and_back() {
    let lab = lab(
        &[with(task(0), "note", json!("é\n\u{2028}"))],
        r#"
def write(episode): return ["plain", rubrium.Criterion(episode.task.rubric[0].text, -2, ["tag"])]
def each(answers): return [rubrium.Rubric([rubrium.Criterion(answer.text)]) for answer in answers]
def judge(answers, rubrics): return [[[True, 0.5] for _ in rubric.criteria] for rubric in rubrics]
def note(episode, path): return {"note": episode.task.fields["note"], "step": episode.step, "path": path}
def f(episode, answers, verdicts, scores, note, each):
    episode.measure("seen", 1, 4)
    assert [rubric.criteria[0].text for rubric in each] == ["answer 0", "answer 1"] and answers[1].ids == [1, 1, 1]
    return [verdicts[0].met[1][1] + len(note["note"]), scores[0]]"#,
    );
    lab.write(
        "scenario.toml",
        &format!(
            r#"{SCENARIO}
write = {{ type = "python", path = "own.py", function = "write", returns = "rubric" }}
each = {{ type = "python", path = "own.py", function = "each", returns = "rubrics", inputs.answers = "reasoner" }}
judge = {{ type = "python", path = "own.py", function = "judge", returns = "verdicts" }}
note = {{ type = "python", path = "own.py", function = "note", returns = "json", options.path = "./notes" }}
score = {{ type = "score", inputs.verdicts = "judge" }}"#
        ),
    );
    lab.run(&[
        "nodes.judge.inputs={answers='reasoner',rubrics='write'}",
        "nodes.own.inputs={verdicts='judge',scores='score',note='note',each='each'}",
    ]);
    let episode = &lab.episodes()[0];
    assert_eq!(episode["scores"]["own"], json!([3.5, -0.5]));
    assert_eq!(texts(&episode["rubrics"]["write"][0]["criteria"]), json!(["plain", "base 1000"]));
    assert_eq!(episode["json"]["note"], json!({ "note": "é\n\u{2028}", "step": 1, "path": lab.path("notes") }));
    assert_eq!(lab.metrics()[0]["own/seen"], 0.25);
}

#[test]
fn async_calls_are_all_in_flight_at_once_in_one_process() {
    let lab = lab(
        &tasks(16),
        "
arrived, everyone = [], asyncio.Event()
async def f(episode, answers):
    arrived.append(1)
    if len(arrived) == 16: everyone.set()
    await everyone.wait()
    return [int(episode.task.id), len(arrived)]",
    );
    lab.run(&["run.window=16", "nodes.own.timeout=5"]);
    assert_eq!(outcomes(&lab), (0..16).map(|n| (n.to_string(), json!([f64::from(n), 16.0]))).collect::<Json>());
}

#[test]
fn a_function_asks_the_models_that_its_node_names() {
    let lab = lab(
        &[task(0), with(task(1), "proposals", json!([["one", "three"]]))],
        r#"
def f(episode, answers):
    samples = episode.model().sample([{"role": "system", "content": "{{ raw }}"}], n=2, max_tokens=3)
    return [len(samples[1].text) * samples[1].truncated, episode.model("judge").decide("Good?", levels=5)]
async def g(episode, answers):
    return [len(await episode.model().sample_async("Hi", n=3)), await episode.model().decide_async("Good?")]
def unnamed(episode, answers): episode.model("policy").sample("Hi")
def misspelt(episode, answers): episode.model().sample("Hi", max_token=1)
def alone(episode): return episode.model().sample("Hi")"#,
    );
    let judge = "nodes.own.models=['judge']";
    lab.run(&[judge]);
    assert_eq!(outcomes(&lab)["1"], json!([5.0, 0.25]));
    assert!(NOTES.take().prompts.iter().any(|(node, messages)| node == "own" && messages[0].content == "{{ raw }}"));
    lab.run_in("async", &[judge, "nodes.own.function=g"]).unwrap();
    assert_eq!(column(&lab.lines("async/episodes.jsonl"), "scores"), json!(vec![json!({ "own": [3.0, 1.0] }); 2]));
    assert_mentions(&failure(&lab, &[judge, "nodes.own.function=unnamed"]), &["in unnamed", "name the model `policy`"]);
    assert_mentions(&failure(&lab, &[judge, "nodes.own.function=misspelt"]), &["ValueError", "`max_token`"]);

    // A model's skip keeps its cause.
    lab.write_tasks("tasks.jsonl", &[with(task(0), "fail", json!("skip")), task(1)]);
    let path = format!("nodes.first.path={}", lab.path("own.py").display());
    let first = "nodes.first={type='python',function='alone',returns='json',models=['judge']}";
    lab.run_in("skip", &[judge, first, &path, "nodes.reasoner.inputs.first=first"]).unwrap();
    let dropped = lab.lines("skip/episodes.jsonl").into_iter().find_map(|episode| episode.get("dropped").cloned());
    assert_eq!(dropped, Some(json!({ "node": "first", "cause": "prompt_too_long", "detail": "the scripted skip" })));
}

#[test]
fn a_function_returns_samples_that_it_drew_and_they_are_trained_on() {
    let lab = lab(
        &[with(task(0), "proposals", json!([["one", "two", "three"]]))],
        r#"
def f(answers): return [len(answer.text) for answer in answers]
def draw(episode):
    episode.model("judge").sample("Unused", n=2)
    first, _, last = episode.model().sample("Hi", n=3)
    last.text, last.ids = "3!", [9]
    return [last, first]
def forged(): return [rubrium.Sample("mine", 1, False)]
def others(episode): return episode.model("judge").sample("Hi", n=2)"#,
    );
    let own =
        "{ type = 'python', path = 'own.py', function = 'draw', returns = 'samples', models = ['policy', 'judge'] }";
    lab.write("scenario.toml", &SCENARIO.replace(r#"{ type = "reasoner", model = "policy", n = 2 }"#, own));
    lab.run(&[]);
    assert_eq!(texts(&lab.episodes()[0]["answers"]), json!(["3!", "one"]));
    let [update] = &NOTES.take().updates[..] else { panic!() };
    let trained = update.groups[0].iter().map(|(ids, advantage)| (ids.output.clone(), advantage.round()));
    assert_eq!(Vec::from_iter(trained), [(vec![2; 3], -1.0), (vec![0; 3], 1.0)]);
    assert_mentions(&failure(&lab, &["nodes.reasoner.function=forged"]), &["only a sample that it drew"]);
    assert_mentions(&failure(&lab, &["nodes.reasoner.function=others"]), &["not from `policy`"]);
    assert_mentions(&lab.errors(&["nodes.reasoner.models=['judge']"]), &["holds samples of the model `judge`"]);
    assert_mentions(&lab.errors(&["nodes.reasoner.models=[]"]), &["must name one"]);
}

#[test]
fn a_trl_function_gets_what_trl_would_pass() {
    let chat = json!([{ "role": "user", "content": "Hi" }]);
    let lab = lab(
        &[json!({ "id": "plain", "prompt": "Go", "solution": "1" }), json!({ "id": "chat", "prompt": chat })],
        r#"
import signal
def f(prompts, completions, completion_ids, solution, id, trainer_state, log_metric, log_extra):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
    log_metric("done", trainer_state.global_step / trainer_state.max_steps)
    assert completion_ids == [[0, 0, 0], [1, 1, 1]]
    if id == ["plain"] * 2:
        assert (prompts, completions, solution) == (["Go"] * 2, ["answer 0", "answer 1"], ["1"] * 2)
        return [1, float("nan")]
    assert prompts[1] == [{"role": "user", "content": "Hi"}] and solution == [None] * 2
    assert completions[1] == [{"role": "assistant", "content": "answer 1"}]
    return [None, 2.5]"#,
    );
    lab.run(&["nodes.own.type=trl_reward", "run.epochs=4"]);
    assert_eq!(outcomes(&lab), json!({ "plain": [1.0, null], "chat": [null, 2.5] }));
    assert_eq!(column(&lab.metrics(), "own/done"), json!([0.0, 0.25, 0.5, 0.75]));
    assert_eq!(lab.metrics()[0]["own/none_share"], 0.5);
}

#[test]
fn a_sample_that_no_function_scores_is_left_out_of_its_group() {
    let source = "def f(rewards, **_): return rewards[0]\ndef g(**_): return [None, 2, None, None]";
    let trained = |rewards: Json, more: &[&str]| {
        let lab = lab(&[with(task(0), "rewards", rewards.clone())], source);
        lab.write_tasks("held.jsonl", &[with(task(1), "rewards", rewards)]);
        let other = format!(
            "{{type='trl_reward',path='{}',function='g',inputs.answers='reasoner'}}",
            lab.path("own.py").display()
        );
        let (other, held_out) =
            (format!("nodes.other={other}"), format!("eval.data={}", lab.path("held.jsonl").display()));
        let settings = ["nodes.own.type=trl_reward", "nodes.reasoner.n=4", "nodes.learner.loss=dr_grpo", &other];
        lab.run(&[&settings[..], &["eval={score='reward',n=4}", &held_out], more].concat());
        let group = NOTES.take().updates.remove(0).groups.remove(0);
        let advantages: Vec<_> = group.iter().map(|(ids, advantage)| (ids.output[0], *advantage)).collect();
        let last = lab.metrics().pop().unwrap();
        assert_eq!(last["reward/mean"], last["eval/score"]);
        (advantages, last["reward/mean"].as_f64().unwrap())
    };
    assert_eq!(trained(json!([-1, null, -1, -1]), &[]), (vec![(0, 0.0), (2, 0.0), (3, 0.0)], -1.0));
    let shifted = ["nodes.reward.formula=own + 1", "nodes.reward.inputs.other=other"];
    assert_eq!(trained(json!([-1, null, -3, -2]), &shifted), (vec![(0, 1.0), (2, -1.0), (3, 0.0)], -1.0));
    // Where another function scores it, `None` adds nothing, as in TRL's sum.
    let summed = ["nodes.reward.formula=own + other", "nodes.reward.inputs.other=other"];
    assert_eq!(trained(json!([1, null, null, 0]), &summed), (vec![(0, 0.0), (1, 1.0), (3, -1.0)], 1.0));
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs TRL")]
fn trls_own_reward_functions_work_unchanged() {
    let task = json!({ "prompt": [{ "role": "user", "content": "Hi" }], "tokens": [3, 9] });
    let lab = lab(
        &[task],
        r#"
from trl.rewards import get_soft_overlong_punishment, think_format_reward
from rubrium._calls import as_written
f = get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)
thoughts = [rubrium.Sample("Four.", 9, False, "Hm."), rubrium.Sample("", 9, True, "Hm"), rubrium.Sample("4", 9, False)]
assert think_format_reward([[{"content": as_written(sample)}] for sample in thoughts]) == [1, 0, 0]"#,
    );
    lab.run(&["nodes.own.type=trl_reward", &format!("nodes.own.interpreter={ROOT}/.venv/bin/python")]);
    assert_eq!(lab.episodes()[0]["scores"]["own"], json!([0.0, -0.75]));
}

#[test]
fn a_proposal_reaches_only_the_listed_checks_and_cannot_end_the_run() {
    let lab = lab(
        &[with(
            task(0),
            "rubric",
            json!([{ "check": "ends(\"1\")", "weight": 1 }, { "check": "has_digit", "weight": 1 }]),
        )],
        r#"
async def ends(answer, end, *, episode): return episode.step == 1 and answer.endswith(end)
def unlisted(answer): open(__file__ + ".called", "w")"#,
    );
    let calls = ["ends(\"0\")", "unlisted", "os.getpid()", "ends(5)", "ends(unlisted(1))", "ends()"];
    let mut lab = lab;
    lab.registry = std::mem::take(&mut lab.registry).role::<Proposer>("proposer", "");
    let grader = |rubrics: &str| {
        format!(
            "{{ type = 'grader', python = {{ path = 'own.py', functions = ['ends'] }}, \
             inputs = {{ answers = 'reasoner', rubrics = '{rubrics}' }} }}"
        )
    };
    let scenario = SCENARIO.replace("own = { type = \"python\"", "unused = { type = \"python\"");
    lab.write(
        "scenario.toml",
        &format!(
            "{scenario}base.type = 'task_rubric'\nnew = {{ type = 'proposer', calls = {} }}\n\
             given = {}\nproposed = {}\nown = {{ type = 'score', inputs.verdicts = 'given' }}\n\
             more = {{ type = 'score', inputs.verdicts = 'proposed' }}",
            json!(calls),
            grader("base"),
            grader("new")
        ),
    );
    lab.run(&["nodes.reward.inputs.more=more"]);
    let verdicts = &lab.episodes()[0]["verdicts"];
    assert_eq!(verdicts["given"]["rubrics"][0]["met"], json!([[0.0, 1.0], [1.0, 1.0]]));
    let proposed = &verdicts["proposed"]["rubrics"][0];
    assert_eq!((&proposed["met"], texts(&proposed["rejected"])), (&json!([[1.0, 0.0]]), json!(calls[1..])));
    assert!(!lab.path("own.py.called").exists());

    assert_mentions(&lab.errors(&["nodes.given.python.functions=['json']"]), &["already has a check named `json`"]);
    assert_mentions(&lab.errors(&["nodes.given.python.functions=['unlisted']"]), &["no check is named `ends`"]);
    lab.write_tasks("tasks.jsonl", &[with(task(0), "rubric", json!([{ "check": "ends(5)", "weight": 1 }]))]);
    assert_mentions(&failure(&lab, &[]), &["`ends` raised an exception", "TypeError"]);
}

/// Sends these checks as if a model had proposed them.
#[derive(serde::Deserialize)]
struct Proposer {
    calls: Vec<String>,
}

#[async_trait::async_trait(?Send)]
impl rubrium::Role for Proposer {
    fn ports(&self) -> rubrium::Ports {
        rubrium::Ports::default().output("rubrics", rubrium::Kind::Rubrics, rubrium::Index::Single)
    }

    async fn fire(&self, _: &rubrium::Firing) -> Result<rubrium::Outputs, rubrium::Failure> {
        use rubrium::{Criterion, Origin, Rubric};
        let criterion = |call: &String| Criterion { check: Some(call.clone()), ..Criterion::new(call, 1.0) };
        let given = Rubric::given(self.calls.iter().map(criterion).collect());
        Ok(vec![Rubric { origin: Origin::Proposed, ..given }.into()])
    }
}

#[test]
fn a_run_does_not_resume_with_an_edited_reward() {
    let lab = lab(&tasks(1), "from shared import best\ndef f(answers): return [best.SCORE, 0]");
    lab.write("shared/best.py", "SCORE = 1");
    lab.run(&[]);
    lab.write("unrelated.py", "");
    assert_eq!(lab.run(&["run.epochs=2"]).step, 2);
    for file in ["own.py", "shared/best.py"] {
        let source = std::fs::read_to_string(lab.path(file)).unwrap();
        lab.write(file, &format!("{source}\nSCORE = 2"));
        let error = lab.run_in("run", &["run.epochs=3"]).unwrap_err();
        assert_mentions(&format!("{error:#}"), &["can't resume", "own.py, or a file that it imports, has changed"]);
        lab.write(file, &source);
    }
}

#[test]
fn a_child_that_is_started_again_does_not_load_an_edit() {
    let source = "def f(answers):\n    open(__file__, 'a').write('# edited\\n')\n    time.sleep(60)";
    assert_mentions(&failure(&lab(&tasks(2), source), &["nodes.own.timeout=0.5"]), &["changed since the run began"]);
}
