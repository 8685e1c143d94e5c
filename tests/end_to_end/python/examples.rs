use super::*;

#[test]
fn the_python_example_gives_the_rewards_worked_out_by_hand() {
    let lab = Lab::new(&[]);
    lab.write("scenario.toml", &format!("extends = '{ROOT}/examples/python/scenario.toml'"));
    lab.run(&["models={policy.type='scripted',judge.type='scripted'}"]);
    // "answer N" is 0.95 brief and polite. From N = 2 it counts, for 1/3. The topic "answer" adds 2/3 and 1.
    for episode in lab.episodes() {
        let least = if episode["question"].as_str().unwrap().contains("Mars") { 1.95 + 5.0 / 3.0 } else { 1.95 };
        let rewards = episode["rewards"]["reward"]["rewards"].as_array().unwrap();
        for (found, expected) in rewards.iter().zip([least, least, least + 1.0 / 3.0, least + 1.0 / 3.0]) {
            assert!((found.as_f64().unwrap() - expected).abs() < 1e-12, "{rewards:?}");
        }
    }
    assert_eq!(lab.metrics()[0]["polite/model_verdicts"], 8);
}

/// The interface of IFBench's module of that name, over instructions of our own.
const EVALUATION_LIB: &str = r#"
from collections import namedtuple
from types import SimpleNamespace

InputExample = namedtuple("InputExample", "key instruction_id_list prompt kwargs")
CHECKS = {"toy:has": lambda text, word: word in text, "toy:short": lambda text, most: len(text) <= most}

def follows(inp, text):
    followed = [CHECKS[name](text, **given) for name, given in zip(inp.instruction_id_list, inp.kwargs)]
    return SimpleNamespace(follow_instruction_list=followed)

def test_instruction_following_strict(inp, prompt_to_response):
    return follows(inp, prompt_to_response[inp.prompt])

def test_instruction_following_loose(inp, prompt_to_response):
    return follows(inp, prompt_to_response[inp.prompt].replace(" ", ""))
"#;

#[test]
fn the_ifbench_example_reports_the_four_accuracies() {
    let (has, short) = (json!({ "word": "answer", "most": null }), json!({ "word": null, "most": 7 }));
    let lab = Lab::new(&[
        json!({ "key": "0", "prompt": "A", "instruction_id_list": ["toy:has"], "kwargs": [has] }),
        json!({ "key": "1", "prompt": "B", "instruction_id_list": ["toy:has", "toy:short"], "kwargs": [has, short] }),
    ]);
    lab.write("IFBench/evaluation_lib.py", EVALUATION_LIB);
    // The tests share their environment, so a wrapper sets the search path.
    lab.write("python", &format!("#!/bin/sh\nPYTHONPATH={} exec python3 \"$@\"\n", lab.path("IFBench").display()));
    std::fs::set_permissions(lab.path("python"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    lab.write("scenario.toml", &format!("extends = '{ROOT}/examples/ifbench/scenario.toml'\nrun.data = 'tasks.jsonl'"));
    assert_mentions(&lab.errors(&[]), &["No module named 'evaluation_lib'"]);
    lab.run(&["models.policy.type=scripted", &format!("nodes.ifbench.interpreter={}", lab.path("python").display())]);
    let figures = ["score", "ifbench.instruction_strict", "ifbench.prompt_loose", "ifbench.instruction_loose"];
    assert_eq!(
        json!(figures.map(|name| lab.metrics()[0][format!("eval/{name}")].clone())),
        json!([0.5, 2.0 / 3.0, 1.0, 1.0])
    );
}
