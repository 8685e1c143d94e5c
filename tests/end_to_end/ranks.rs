//! The binary as several processes, training a small random-weight model together.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use serde_json::{Value as Json, json};

use crate::{
    reference::fixture,
    support::{Lab, assert_mentions, column},
};

const TORCHRUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/torchrun");

/// A step has two of four tasks. One is always dropped, and then one of two ranks has nothing to learn from.
fn lab() -> Lab {
    let rubric = json!([
        { "text": "It is short.", "check": "max_words(1)", "weight": 2 },
        { "text": "It has no commas.", "check": "no_commas", "weight": 1 },
    ]);
    let prompts = ["Count.".into(), "Say a few words about the sea.".into(), "Why?".into(), "Long. ".repeat(200)];
    let lab = Lab::new(&prompts.map(|prompt: String| json!({ "prompt": prompt, "rubric": rubric })));
    // With the usual epsilon, a gradient that is all rounding error would move a weight as far as any other.
    let scenario = r#"
        extends = "evorubric-small"
        run = { data = "tasks.jsonl", batch = 2, epochs = 100, max_dropped = 0.6, peer_timeout = 120 }
        eval.max_tasks = 3
        nodes.reasoner.sampling.max_prompt_tokens = 200
        nodes.generator = { n = 16, checks = ["has_digit"], sampling = { max_tokens = 80, max_prompt_tokens = 2000, temperature = 3 } }
        nodes.learner = { learning_rate = 1e-3, adam_epsilon = 1e-4 }
    "#;
    let model = format!("models.policy = {{ weights = '{}', device = 'cpu', dtype = 'float32' }}", fixture("qwen3"));
    lab.write("scenario.toml", &format!("{scenario}\n{model}"));
    lab
}

fn arguments(out: &str, steps: usize) -> String {
    format!("run scenario.toml --set run.steps={steps} --set run.checkpoint_every=1 --out {out} --resume")
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

/// Standard output.
fn torchrun(lab: &Lab, arguments: &str) -> String {
    let mut command = Command::new(TORCHRUN);
    command.args(["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", &free_port(), "--no-python"]);
    command.arg(env!("CARGO_BIN_EXE_rubrium")).args(arguments.split_whitespace());
    let output = command.env("OMP_NUM_THREADS", "1").current_dir(lab.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn both(lab: &Lab, out: &str, steps: usize) -> [Command; 2] {
    [(); 2].map(|()| lab.command(&arguments(out, steps)))
}

/// As `srun` starts them. torchrun would stop a survivor itself.
fn srun(commands: [Command; 2]) -> [Child; 2] {
    let (port, mut ranks) = (free_port(), 0..);
    commands.map(|mut command| {
        let rank = ranks.next().unwrap().to_string();
        command.envs([("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PROCID", &rank), ("SLURM_LOCALID", &rank)]);
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port), ("OMP_NUM_THREADS", "1")]);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    })
}

#[track_caller]
fn assert_all_end(ranks: [Child; 2], code: i32, said: &[&str]) {
    for output in ranks.map(|rank| rank.wait_with_output().unwrap()) {
        let printed = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{printed}");
        assert_mentions(&printed, said);
    }
}

/// The values in single precision of `STEM.safetensors`, or of its shards, in order of their tensors' names.
fn values(lab: &Lab, stem: &str) -> Vec<f64> {
    let names = match fs::read(lab.path(&format!("{stem}.safetensors.index.json"))) {
        Ok(_) => [1, 2].map(|number| format!("{stem}-{number:05}-of-00002.safetensors")).into(),
        Err(_) => vec![format!("{stem}.safetensors")],
    };
    let mut tensors = BTreeMap::new();
    for bytes in names.iter().map(|name| fs::read(lab.path(name)).unwrap()) {
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(usize::from_le_bytes(*length));
        for (name, tensor) in serde_json::from_slice::<BTreeMap<String, Json>>(header).unwrap() {
            let [start, end] = [0, 1].map(|n| tensor["data_offsets"][n].as_u64().unwrap_or(0) as usize);
            tensors.insert(name, data[start..end].to_vec());
        }
    }
    let bytes: Vec<u8> = tensors.into_values().flatten().collect();
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value).into()).collect()
}

fn assert_same_run(lab: &Lab, step: usize) {
    for log in ["episodes.jsonl", "eval.jsonl"] {
        assert!(lab.lines(&format!("first/{log}")) == lab.lines(&format!("second/{log}")), "{log}");
    }
    let [first, second] = ["first", "second"].map(|run| lab.lines(&format!("{run}/metrics.jsonl")));
    assert_eq!((first.len(), second.len()), (step + 1, step + 1));
    for (first, second) in first.iter().zip(&second).skip(1) {
        for name in ["learner/loss", "learner/grad_norm", "learner/entropy"] {
            let [first, second] = [first, second].map(|metrics| metrics[name].as_f64().unwrap());
            assert!((first - second).abs() < 1e-4 * (1.0 + first.abs()), "{name}: {first}, {second}");
        }
    }
    // The first moment is a weighted sum of all the steps' gradients.
    for (file, tolerance) in [("optimiser/exp_avg", 1e-3), ("model/model", 1e-5)] {
        let [first, second] =
            ["first", "second"].map(|run| values(lab, &format!("{run}/checkpoints/step-{step:06}/policy/{file}")));
        let difference: f64 = first.iter().zip(&second).map(|(first, second)| (first - second).powi(2)).sum();
        let error = (difference / first.iter().map(|value| value * value).sum::<f64>()).sqrt();
        println!("step {step}, {file}: a relative error of {error:.1e}");
        assert!(first.len() == second.len() && error < tolerance, "{file}: {error}");
    }
}

#[test]
fn conversations_are_the_same_on_two_ranks() {
    let lab = lab();
    let more = r#"
        models.policy.recompute = true # so that groups move between the ranks
        [nodes.reasoner]
        turns = 3
        grammar = 'start: /[a-z, ]{1,6}/'
        sampling.max_prompt_tokens = 400
        speakers.user = { model = "policy", sampling = { max_tokens = 60, stop = ["a", "e", "t", "o"] } }
    "#;
    fs::rename(lab.path("scenario.toml"), lab.path("base.toml")).unwrap();
    lab.write("scenario.toml", &format!("extends = 'base.toml'\n{more}"));
    lab.rubrium(&arguments("first", 2));
    torchrun(&lab, &arguments("second", 2));
    assert_same_run(&lab, 2);
    assert!(lab.lines("first/episodes.jsonl").iter().any(|episode| episode["answers"][0]["turns"][2].is_object()));
}

#[test]
fn nested_episodes_and_shared_stores_are_the_same_on_two_ranks() {
    let lab = lab();
    let more = r#"
        stores = { pool.scope = "run", asked = { scope = "run", capacity = 3, similarity = 0.8 } }
        [nodes.challenger]
        type = "challenger"
        model = "policy"
        n = 2
        prompt = "Ask."
        sampling.max_tokens = 60
        grammar = 'start: "<question>" /[a-z]{4} [a-z]{4}/ "</question>"'
    "#;
    let nodes = [
        "nodes.bank={type='bank',store='asked',inputs.tasks='challenger'}",
        "nodes.drawn={type='draw',store='asked',n=2}",
        "nodes.solver={type='reasoner',model='policy',n=3,inputs.for_each='drawn'}",
        "nodes.solved={type='reward',formula='samples.index',inputs.samples='solver'}",
        "nodes.learner.inputs.solved='solved'",
    ];
    fs::rename(lab.path("scenario.toml"), lab.path("base.toml")).unwrap();
    lab.write("scenario.toml", &format!("extends = 'base.toml'\n{more}"));
    let arguments = |out, steps| format!("{} --set {}", arguments(out, steps), nodes.join(" --set "));
    lab.rubrium(&arguments("first", 4));
    torchrun(&lab, &arguments("second", 4));
    assert_same_run(&lab, 4);
    assert!(lab.lines("second/episodes.jsonl").iter().any(|episode| episode["nested"][1]["advantages"].is_object()));
}

#[test]
fn two_ranks_under_torchrun_train_as_one_does_and_each_resumes_from_the_other() {
    let lab = lab();
    lab.rubrium(&arguments("first", 2));
    assert_eq!(torchrun(&lab, &arguments("second", 2)).matches("Held-out score:").count(), 1);
    assert_same_run(&lab, 2);
    assert!(column(&lab.lines("second/metrics.jsonl"), "dropped").as_array().unwrap().contains(&json!(1)));

    torchrun(&lab, &arguments("first", 4));
    lab.rubrium(&arguments("second", 4));
    assert_same_run(&lab, 4);
    let recalls = |episode: &Json| episode["rubrics"]["history"][0]["criteria"][0].is_object();
    assert!(lab.lines("first/episodes.jsonl").iter().any(recalls), "no pool was used");
}

#[test]
fn killing_one_rank_ends_the_other_with_an_error_and_the_run_resumes() {
    let lab = lab();
    let [mut survivor, mut victim] = srun(both(&lab, "killed", 5));
    let mut progress = BufReader::new(survivor.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(progress.any(|line| line.starts_with("step 2/5")));
    victim.kill().unwrap();
    victim.wait().unwrap();
    assert_mentions(&progress.collect::<String>(), &["rank 0 lost another rank"]);
    assert_eq!(survivor.wait().unwrap().code(), Some(1));

    for out in ["killed", "unbroken"] {
        assert_all_end(srun(both(&lab, out, 5)), 0, &[]);
    }
    assert!(values(&lab, "killed/model/model") == values(&lab, "unbroken/model/model"));
    assert!(lab.lines("killed/episodes.jsonl") == lab.lines("unbroken/episodes.jsonl"));
}

#[test]
fn a_full_disk_or_a_damaged_shard_on_one_rank_ends_both_with_the_cause() {
    let lab = lab();
    assert_all_end(srun(both(&lab, "run", 1)), 0, &[]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 8; exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_rubrium")]);
    limited.args(arguments("run", 2).split(' ')).current_dir(lab.path(""));
    assert_all_end(
        srun([lab.command(&arguments("run", 2)), limited]),
        1,
        &["model-00002-of-00002.safetensors", "File too large"],
    );
    assert_all_end(srun(both(&lab, "run", 2)), 0, &[]);

    // Neighbours are checked by different ranks.
    for name in ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"] {
        let path = lab.path("run/checkpoints/step-000002/policy/model").join(name);
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[1..]).unwrap();
        assert_all_end(srun(both(&lab, "run", 3)), 1, &[name, "has changed", "That of step 1 is whole"]);
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn two_ranks_train_on_given_completions() {
    let lab = Lab::new(&["Yes", "No"].map(|completion| json!({ "prompt": completion, "completion": completion })));
    let model = format!("models.policy = {{ type = 'torch', weights = '{}', device = 'cpu' }}", fixture("qwen3"));
    let rest = "run = { data = 'tasks.jsonl', batch = 2, epochs = 9 }\nnodes.learner = { type = 'supervised', learning_rate = 1e-2 }";
    lab.write("scenario.toml", &format!("{model}\n{rest}"));
    assert_all_end(srun(both(&lab, "run", 2)), 0, &[]);
    let losses: Vec<f64> = lab.metrics().iter().filter_map(|step| step["learner/loss"].as_f64()).collect();
    assert!(losses[1] < losses[0], "{losses:?}");
}

#[test]
fn a_run_that_learns_nothing_fails_on_every_rank() {
    let lab = lab();
    let mut commands = both(&lab, "run", 1);
    commands.iter_mut().for_each(|command| _ = command.args(["--set", "nodes.learner.learning_rate=0"]));
    assert_all_end(srun(commands), 1, &["never made a real update"]);
}
