//! Loading and checking scenarios and data.

use serde_json::json;

use crate::{
    scripted::NOTES,
    support::{Lab, SCRIPTED, assert_mentions, shared_data, task, tasks, with},
};

#[test]
fn a_miswired_scenario_gets_all_its_faults_at_once() {
    let errors = Lab::new(&tasks(1)).errors(&[
        "run.epoch=2",
        "run.batch=0",
        "models.policy.sampling.temprature=1",
        "nodes.history.store=pol",
        "nodes.reasoner.nn=3",
        "nodes.reasoner.promt=Hi",
        "nodes.generator.inputs.base=verifier",
        "nodes.verifier.domain=medicine",
        "nodes.grade_base.model=juge",
        "nodes.grade_base.inputs.answers=base",
        "nodes.grade_history.inputs.rubrics=histry",
        "nodes.grade_new.inputs.rubric=verifier",
        "remove=['nodes.base_score.inputs']",
        "nodes.history_score.type=scor",
        "nodes.memory.inputs.add=peers.bst",
        "nodes.rubric_reward.formula=validity + rubric.kep + bonus",
    ]);
    let expected = [
        "run.epoch: unknown key; did you mean `epochs`?",
        "run.batch: invalid value",
        "models.policy.sampling.temprature: unknown key; did you mean `temperature`?",
        "nodes.history.store: no store is named `pol`; did you mean `pool`?",
        "nodes.reasoner.nn: unknown key",
        "nodes.reasoner.promt: unknown key; did you mean `prompt`?",
        "nodes.verifier.inputs.rubrics: closes a cycle: generator -> verifier -> generator",
        "nodes.verifier.domain: unknown value `medicine`; did you mean `medical`?",
        "nodes.grade_base.model: no model is named `juge`; did you mean `judge`?",
        "nodes.grade_base.inputs.answers: needs samples, but `base` sends rubrics",
        "nodes.grade_history.inputs.rubrics: no node is named `histry`; did you mean `history`?",
        "nodes.grade_new.inputs.rubric: no such input; did you mean `rubrics`?",
        "nodes.base_score.inputs.verdicts: is not wired; it needs verdicts",
        "nodes.history_score.type: unknown type `scor`; did you mean `score`?",
        "nodes.memory.inputs.add: `peers` has no output `bst`; did you mean `best`?",
        "nodes.rubric_reward: the formula uses `rubric.kep`, which is not a field of verdicts; did you mean `kept`?",
        "nodes.rubric_reward: the formula uses `bonus`",
    ];
    assert_mentions(&errors, &expected);
    assert_mentions(&errors, &[&format!("{} errors", expected.len())]);
    assert_eq!(NOTES.take().loaded, 0);
}

#[test]
fn each_fault_is_reported_alone() {
    let lab = Lab::new(&tasks(1));
    let cases = [
        (
            "nodes.answer_reward.inputs.current=peers.rho",
            "nodes.answer_reward.inputs.current: `peers.rho` is indexed by the samples of `generator`, \
             but the input `samples` by those of `reasoner`",
        ),
        (
            "nodes.peers.inputs.verdicts=grade_base",
            "nodes.peers.inputs.verdicts: `grade_base` is one value for the episode",
        ),
        (
            "nodes.verifier.inputs.against=generator",
            "nodes.verifier.inputs.against: `generator` has an entry for each sample",
        ),
        ("nodes.rubric_reward.inputs.rho=peers", "`peers` is ambiguous here"),
        (
            "nodes.generator.model=initial",
            "nodes.learner.inputs.rubrics: `rubric_reward` holds samples of the model `initial`",
        ),
        ("nodes.second={type='learner', inputs={a='answer_reward'}}", "`learner` already trains `policy`"),
        ("remove=['nodes.learner.inputs']", "nodes.learner.inputs: is empty; it needs rewards"),
        ("stores.pool.capacity=0", "stores.pool.capacity: invalid value: integer `0`, expected a whole number above 0"),
        ("remove=['nodes.reasoner.n']", "nodes.reasoner: it needs either `n` or `paired`"),
        ("nodes.answer_reward.formula=base +", "nodes.answer_reward.formula: syntax error"),
        ("nodes.answer_reward.formula=base + range(9)", "the formula uses `range`"),
        (
            "nodes.grade_base.prompt={{ anser }}",
            "nodes.grade_base: the template uses the unknown `anser`; did you mean `answer`?",
        ),
        ("nodes.generator.checks=['max_word']", "no check is named `max_word`"),
        ("nodes.learner.clip=[0.2, 0.28]", "`clip` must be the ratio's bounds"),
        ("eval={split=0.5, score='grade_base'}", "eval.score: needs scores or rewards"),
        ("remove=['nodes.learner', 'nodes.memory', 'eval']", "nothing would run"),
    ];
    for (setting, expected) in cases {
        assert_mentions(&lab.errors(&[setting]), &["1 error\n", expected]);
    }
}

#[test]
fn layers_merge_and_paths_follow_the_file_that_names_them() {
    let lab = Lab::new(&[]);
    lab.write("base/middle.toml", &format!("{SCRIPTED}nodes.reasoner.prompt = {{ file = 'ask.j2' }}"));
    lab.write("base/ask.j2", "\u{feff}Please:\r\n{{ question }}");
    lab.write_tasks("base/tasks.jsonl", &tasks(2));
    lab.write("scenario.toml", "extends = 'base/middle.toml'\nremove = ['nodes.learner.inputs.rubrics']\nrun.seed = 7");
    let (scenario, data) = lab.load(&["run.batch=3"]).unwrap();
    assert_eq!((scenario.run.epochs, scenario.run.seed, scenario.run.batch.get(), data.train.len()), (1, 7, 3, 2));
    assert_eq!(scenario.resolved.table["nodes"]["reasoner"]["prompt"], "Please:\n{{ question }}");
    assert_eq!(scenario.pruned, ["rubric_reward"]);

    // What a run writes down is a scenario that stands alone.
    lab.write("scenario.toml", &scenario.resolved.to_toml().unwrap());
    assert_eq!(lab.load(&[]).unwrap().0.resolved.table, scenario.resolved.table);

    assert_mentions(&lab.errors(&["remove=['nodes.lerner']"]), &["did you mean `learner`?"]);
    lab.write("scenario.toml", "extends = 'scenario.toml'");
    assert_mentions(&lab.errors(&[]), &["circle"]);
}

#[test]
fn models_that_only_pruned_nodes_name_are_not_loaded() {
    let lab = Lab::new(&tasks(1));
    lab.run(&[
        "remove=['nodes.memory', 'nodes.learner.inputs.rubrics', 'nodes.answer_reward.inputs.current']",
        "nodes.answer_reward.formula=base",
    ]);
    let notes = NOTES.take();
    assert_eq!(notes.loaded, 2);
    assert!(notes.prompts.iter().all(|(node, _)| node == "reasoner" || node == "grade_base"));
}

#[test]
fn a_formula_with_a_filter_or_a_test_is_refused_before_the_run() {
    for formula in ["samples.text | length", "task.topic is defined"] {
        let setting = format!("nodes.answer_reward.formula={formula}");
        assert_mentions(&Lab::new(&tasks(1)).errors(&[&setting]), &["no filters"]);
    }
}

#[test]
fn every_bad_row_is_reported_with_its_line() {
    let lab = Lab::new(&[]);
    let rows = [
        task("a").to_string(),
        "{not json".into(),
        task("a").to_string(),
        json!({ "rubric": ["x"] }).to_string(),
        with(task("b"), "rubric", json!([{ "text": "x", "wieght": -1 }])).to_string(),
        with(task("c"), "rubric", json!([{ "check": "max_words(x)", "weight": 1 }])).to_string(),
        with(task("d"), "rubric", json!(null)).to_string(),
        with(task("e"), "rubric", json!(["x", " "])).to_string(),
    ];
    lab.write("tasks.jsonl", &rows.join("\n"));
    let expected = [
        ":2: not JSON",
        ":3: the id `a` is already used",
        ":4: no prompt",
        ":5: `rubric[0]`: needs `weight`",
        ":6: `max_words(x)`",
        ":7: has no criteria",
        ":8: `rubric[1]`: is blank",
    ];
    assert_mentions(&lab.errors(&[]), &expected);
}

#[test]
fn a_file_as_people_save_it_gives_the_same_tasks() {
    let lab = Lab::new(&tasks(2));
    let clean = lab.load(&[]).unwrap().1.fingerprint();
    for text in [format!("\u{feff}{}\r\n\r\n{}\r\n", task(0), task(1)), format!("{:#}", json!(tasks(2)))] {
        lab.write("tasks.jsonl", &text);
        assert_eq!(lab.load(&[]).unwrap().1.fingerprint(), clean);
    }
}

#[test]
fn held_out_tasks_are_never_trained_on() {
    let lab = Lab::new(&tasks(10));
    lab.write_tasks("held.jsonl", &[task("fresh"), with(task(3), "id", json!("renamed"))]);
    let setting = format!("eval.data={}", lab.path("held.jsonl").display());
    assert_mentions(
        &lab.errors(&[&setting]),
        &["held.jsonl:2: this held-out task is also trained on", "tasks.jsonl:4"],
    );

    let (_, data) = lab.load(&["eval.split=0.3"]).unwrap();
    assert_eq!((data.train.len(), data.held_out.len()), (7, 3));
    assert_eq!(lab.load(&["eval.split=0.3", "run.seed=5"]).unwrap().1.fingerprint(), data.fingerprint());
}

#[test]
#[ignore = "needs the benchmarks in RUBRIUM_TEST_DATA"]
fn on_public_data_infobench_loads_as_it_is() {
    let path = shared_data("infobench/tasks.jsonl");
    let setting = format!("run.data={}", path.display());
    let (_, data) = Lab::new(&[]).load(&[&setting]).unwrap();
    assert!(data.train.len() > 100);
    for task in data.train.iter().map(Result::unwrap) {
        assert_eq!(task.rubric.len(), task.fields["decomposed_questions"].as_array().unwrap().len());
        assert_mentions(
            &task.question(),
            &["instruction", "input"].map(|key| task.fields[key].as_str().unwrap_or_default()),
        );
    }
}
