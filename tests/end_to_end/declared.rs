//! What a plug-in declares of its options, and what the core then does with them.

use std::path::Path;

use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium::{
    Declared, Failure, Firing, Index, Kind, OptionKind, Outputs, Ports, Role, Value, data::Dataset, scenario::Scenario,
};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::support::{Lab, assert_mentions, tasks};

const SCENARIO: &str = r#"
run = { data = "tasks.jsonl", steps = 1 }
models.policy.type = "scripted"

[nodes]
reasoner = { type = "reasoner", model = "policy", n = 2 }
own = { type = "own", inputs.answers = "reasoner" }
reward = { type = "reward", formula = "own", inputs = { samples = "reasoner", own = "own" } }
learner = { type = "learner", inputs.answers = "reward" }
"#;

/// Takes any options, and scores answers by their order.
#[derive(Deserialize)]
struct Own {}

#[async_trait(?Send)]
impl Role for Own {
    fn declared() -> Declared {
        use OptionKind::*;
        &[("lexicon", Path), ("tagger.from", PathOrName), ("token", Secret), ("threads", Resumable)]
    }

    fn ports(&self) -> Ports {
        Ports::default().input("answers", Kind::Samples).output("scores", Kind::Scores, Index::Like("answers"))
    }

    async fn fire(&self, _: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![Value::Scores([0.0, 1.0].into())])
    }
}

fn lab() -> Lab {
    let mut lab = Lab::new(&tasks(2));
    lab.registry = rubrium::registry().policy::<crate::scripted::Scripted>("scripted", "").role::<Own>("own", "");
    lab.write("base.toml", SCENARIO);
    lab.write("scenario.toml", "extends = ['base.toml', 'layer/own.toml']");
    lab.write("layer/own.toml", "nodes.own.lexicon = 'words.txt'");
    lab.write("layer/words.txt", "one");
    lab
}

#[test]
fn only_a_declared_path_is_made_relative_to_its_file_though_the_type_is_in_another() {
    let lab = lab();
    let resolved = |options: &str| {
        lab.write("layer/own.toml", &format!("[nodes.own]\n{options}"));
        lab.resolve(&[]).unwrap().table["nodes"]["own"].clone()
    };
    let own = resolved("lexicon = 'absent.txt'\npath = 'words.txt'\nweights = './words.txt'");
    assert_eq!(own["lexicon"], json!(lab.path("layer/absent.txt")));
    assert_eq!([&own["path"], &own["weights"]], ["words.txt", "./words.txt"]);
    for (written, is_path) in [("words.txt", true), ("./new", true), ("org/name", false), (".a.b", false), ("", false)]
    {
        let expected = if is_path { lab.path("layer").join(written) } else { written.into() };
        let own = resolved(&format!("tagger.from = '{written}'"));
        assert_eq!(Path::new(own["tagger"]["from"].as_str().unwrap()), expected);
    }
}

#[test]
fn a_phases_paths_hold_though_its_types_come_later() {
    let lab = lab();
    lab.write("scenario.toml", "extends = 'layer/own.toml'");
    lab.write("layer/own.toml", "phases.only = { extends = '../base.toml', nodes.own.lexicon = 'words.txt' }");
    let phases = lab.resolve(&[]).unwrap().phases(&lab.path("run"), &lab.registry).unwrap();
    assert_eq!(phases[0].resolved.table["nodes"]["own"]["lexicon"], json!(lab.path("layer/words.txt")));
}

#[test]
fn a_resumed_run_may_change_only_what_is_declared_free() {
    let lab = lab();
    lab.run(&[]);
    assert_eq!(lab.run(&["run.steps=2", "nodes.own.threads=8", "nodes.own.token=OTHER_KEY"]).step, 2);
    // Each of these is free in some other type.
    for key in ["nodes.own.timeout", "models.policy.retries"] {
        let (mut scenario, data) = lab.load(&[]).unwrap();
        *key.split('.').fold(&mut scenario.resolved.table, |table, key| &mut table[key]) = json!(1);
        let refusal = rubrium::driver::run(&scenario, &data, &lab.path("run"), true, &|_| {}).unwrap_err();
        assert_mentions(&refusal.to_string(), &[&format!("differs from the run's in {key}\n")]);
    }
    lab.write("layer/words.txt", "two");
    assert_mentions(&lab.run_in("run", &[]).unwrap_err().to_string(), &["words.txt", "has changed"]);
}

#[test]
fn a_secret_itself_is_refused_unrepeated_before_anything_is_written() {
    let lab = lab();
    let refusal = format!("{:#}", lab.run_in("run", &["nodes.own.token=sk-hunter2"]).unwrap_err());
    assert_mentions(&refusal, &["nodes.own: `token` must be a variable's name"]);
    assert!(!refusal.contains("hunter2") && !lab.path("run").exists());
}

#[test]
fn checking_leaves_a_role_as_it_was() {
    let lab = Lab::new(&tasks(1));
    let nodes = "nodes.own = { type = 'python', path = 'own.py', function = 'f', options.extra = 1 }";
    lab.write("base.toml", SCENARIO);
    lab.write("scenario.toml", &format!("extends = 'base.toml'\n{nodes}"));
    lab.write("own.py", "def f(answers, extra): return [0, extra]");
    let scenario = Scenario::check(lab.resolve(&[]).unwrap(), &lab.registry).unwrap();
    let clashing = IndexMap::from([("extra".to_owned(), Kind::Scores)]);
    assert_eq!(scenario.nodes["own"].role.problems(&clashing), ["the function would be given `extra` twice"]);

    let data = Dataset::load(&scenario, &lab.registry).unwrap();
    rubrium::driver::run(&scenario, &data, &lab.path("run"), false, &|_| {}).unwrap();
    assert_eq!(lab.episodes()[0]["scores"]["own"], Json::from([0.0, 1.0]));
}
