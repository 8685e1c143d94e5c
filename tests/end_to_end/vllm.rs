//! The same weights as a local judge and behind a real vLLM, which `make test-servers` installs.

use std::process::Command;

use serde_json::{Value as Json, json};

use crate::{evaluation::grade, server::Serving, support::Lab};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn numbers(json: &Json) -> Vec<f64> {
    json.as_array().map_or_else(|| vec![json.as_f64().unwrap()], |all| all.iter().flat_map(numbers).collect())
}

#[test]
#[ignore = "needs vLLM"]
fn real_servers_give_the_probabilities_of_a_local_judge() {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/serve_vllm.sh"));
    let (_server, address) = Serving::start(command.args([MODEL, "--dtype", "float32"]));
    let rubric = ["It says that a spider has eight legs, and says nothing that is untrue of spiders.", "It is rude."];
    let task = |(response, labels): (&str, [bool; 2])| json!({ "prompt": "How many legs does a spider have?", "response": response, "rubric": rubric, "labels": labels });
    let lab = Lab::new(&[("Eight.", [true, false]), ("Six, you fool.", [false, true])].map(task));
    let example = "{ question = 'Greet me.', answer = 'Go away.', criterion = 'It is kind.', verdict = false }";
    lab.write("shots.toml", &format!("extends = 'evaluate'\nnodes.grader.examples = [{example}]"));
    let (served, local) = (format!("http://{address}/v1"), format!("{MODEL} --set models.judge.dtype=float32"));
    let p = |judge: &str, more: &str| {
        let (lines, _) = grade(&lab, &format!("--data tasks.jsonl --judge {judge} {more}"));
        let p: Vec<f64> = lines.iter().flat_map(|line| numbers(&line["p"])).collect();
        println!("{judge} {more}: {p:.3?}");
        assert!(p.len() == 4 && p.iter().all(|p| (1e-4..0.9999).contains(p)));
        p
    };
    let fast = "--benchmark evaluate+fast --set remove=['defaults.torch']";
    let together = "--set nodes.grader.ask=together";
    for more in ["", "--benchmark shots.toml"] {
        let (served, local) = (p(&served, more), p(&local, more));
        assert!(served.iter().zip(&local).all(|(served, local)| (served - local).abs() < 0.02), "{more}");
    }
    // Here the served judge weighs its verdict after tokens of its own choosing: tags, or the spaces in JSON.
    for more in [fast, together, "--set nodes.grader.votes=3", "--set nodes.grader.levels=5"] {
        _ = [&served, &local].map(|judge| p(judge, more));
    }
    let table = lab.rubrium(&format!("judge-agreement --data tasks.jsonl --judge {served} --judge {MODEL}"));
    let auc = table.lines().find(|line| line.starts_with("auc")).unwrap();
    assert_eq!(auc.matches('(').count(), 2, "{table}");
}
