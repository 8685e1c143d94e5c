//! The report: what the command puts in the page, and what a browser makes of it.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use serde_json::{Value as Json, json};

use crate::{
    agents,
    support::{Lab, SCRIPTED, assert_mentions, column, task, tasks, with},
    sweep::simulation,
};

/// Also in `tests/browser/browsing.py`.
const HOSTILE: &str = "</script><img src=x onerror=alert(1)><!--<script>\u{2028}&amp;";

/// The data in a page that `rubrium report ARGUMENTS` writes.
pub fn report(lab: &Lab, arguments: &str) -> Json {
    let html = fs::read_to_string(lab.path(lab.rubrium(&format!("report {arguments}")).trim())).unwrap();
    let (_, rest) = html.split_once(r#"id="data">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn append(lab: &Lab, name: &str, bytes: &[u8]) {
    fs::File::options().append(true).open(lab.path(name)).unwrap().write_all(bytes).unwrap();
}

/// Two steps, in which one task's criteria meet every fate, and another task is dropped.
fn eventful() -> Lab {
    let first = format!("+2: split 1100\n+1: easy 1111\n+1: bogus {HOSTILE} 1010");
    let second = "+2: later 1100\n+1: last 1000";
    let mut eventful = with(
        task("__proto__"),
        "proposals",
        json!([[first, first, HOSTILE], [second, format!("{second}\n+1: last 1000")]]),
    );
    eventful["prompt"] = HOSTILE.into();
    let lab = Lab::new(&[eventful, task(HOSTILE), task("constructor"), with(task("lost"), "fail", "skip".into())]);
    lab.write_tasks("held-out.jsonl", &[with(task("constructor"), "prompt", "Held out".into())]);
    let more = "eval.data = 'held-out.jsonl'\nstores.pool.capacity = 2\nnodes.grade_base.reasoning = true";
    lab.write("scenario.toml", &format!("{SCRIPTED}{more}"));
    lab.run(&["run.epochs=2"]);
    lab
}

#[test]
fn each_criterion_has_its_life() {
    let page = report(&eventful(), "run");
    let criteria = &page["runs"][0]["detail"]["criteria"];
    let life = |text: &str| {
        let lives = criteria["lives"].as_array().unwrap();
        lives.iter().find(|life| life["text"].as_str().unwrap().starts_with(text)).unwrap()
    };
    assert_eq!(life("easy")["events"], json!([[1, "proposed"], [1, "verified"], [1, "pooled"], [2, "retired"]]));
    assert_eq!(life("split")["events"], json!([[1, "proposed"], [1, "verified"], [1, "pooled"], [2, "evicted"]]));
    assert_eq!(life("bogus")["events"], json!([[1, "proposed"], [1, "rejected"]]));
    assert_eq!(life("bogus")["reason"], "the model found it invalid");
    // Its second copy in one proposal is rejected as a repeat.
    assert_eq!(life("last")["events"], json!([[2, "proposed"], [2, "verified"], [2, "pooled"]]));
    let counts = json!({ "proposed": 9, "verified": 8, "rejected": 1, "pooled": 8, "retired": 1, "evicted": 1 });
    assert_eq!((&criteria["counts"], &criteria["is_whole"]), (&counts, &json!(true)));
}

#[test]
fn the_same_words_with_another_weight_have_a_life_of_their_own() {
    let proposals = json!([["+10: rude 0011\n-1: rude 0011", "+1: fine 1100"]]);
    let rubric = json!([{ "text": "rude 0011", "weight": 1 }]);
    let lab = Lab::new(&[with(with(task(0), "proposals", proposals), "rubric", rubric)]);
    lab.run(&["remove=['nodes.verifier.inputs.against']"]);
    let page = report(&lab, "run");
    let lives = page["runs"][0]["detail"]["criteria"]["lives"].as_array().unwrap();
    let rude = || lives.iter().filter(|life| life["text"] == "rude 0011");
    assert_eq!(column(rude(), "weight"), json!([10.0, -1.0]));
    assert_eq!(json!(rude().map(|life| &life["events"][1][1]).collect::<Vec<_>>()), json!(["verified", "rejected"]));
}

#[test]
fn proposals_that_are_not_selected_count_as_rejected() {
    let task = with(task(0), "proposals", json!([["+1: telling 1100\n+1: flat 1111"]]));
    let task = with(with(task, "ground_truth", "0".into()), "answers", json!(["answer 0", "answer 1", "answer 2"]));
    for scenario in ["dr-tulu", "rlcer"] {
        let lab = Lab::of(scenario, std::slice::from_ref(&task), "nodes.reasoner.n = 4");
        lab.run(&[]);
        let counts = &report(&lab, "run")["runs"][0]["detail"]["criteria"]["counts"];
        assert_eq!(json!([counts["proposed"], counts["rejected"]]), json!([2, 1]), "{scenario}");
    }
}

#[test]
fn a_kl_models_passes_are_no_training_tokens() {
    let lab = simulation();
    let tokens = |out: &str, more: &str| {
        lab.rubrium(&format!("run small.toml --out {out} {more}"));
        report(&lab, out)["runs"][0]["curves"]["tables"][0]["tokens"].clone()
    };
    assert_eq!(tokens("run", "--set nodes.learner.kl={model='initial',weight=0}"), tokens("plain", ""));
    assert!(lab.metrics()[1]["learner/prompt_tokens"].as_f64() > Some(0.0));
}

#[test]
fn a_running_run_is_read_up_to_its_last_whole_line_but_damage_is_named() {
    let lab = eventful();
    let whole = report(&lab, "run");
    assert_eq!(whole["runs"][0]["detail"]["training"]["shown"].as_array().unwrap().len(), 8);
    append(&lab, "run/metrics.jsonl", br#"{"step":3,"step_sec"#);
    // Cut inside a character.
    append(&lab, "run/episodes.jsonl", b"{\"step\":3,\"task\":\"\xc3");
    assert_eq!(report(&lab, "run"), whole);
    append(&lab, "run/metrics.jsonl", b"\n");
    assert_mentions(&lab.rubrium_fails("report run"), &["metrics.jsonl:4 is damaged"]);
}

#[test]
fn only_runs_are_read_and_only_reports_are_written_over() {
    let lab = Lab::new(&tasks(1));
    assert_mentions(&lab.rubrium_fails("report nowhere"), &["nowhere is not a folder"]);
    assert_mentions(&lab.rubrium_fails("report ."), &["holds no run"]);
    lab.run(&[]);
    assert_mentions(&lab.rubrium_fails("report run --out run/metrics.jsonl"), &["is not a report"]);
    assert_eq!(lab.metrics().len(), 1);
}

#[test]
fn a_page_is_replaced_whole_and_keeps_its_link_and_its_permissions() {
    let lab = Lab::new(&tasks(1));
    lab.run(&[]);
    let first = lab.rubrium("report run --out /dev/stdout");
    lab.rubrium("report run --out private.html");
    fs::set_permissions(lab.path("private.html"), Permissions::from_mode(0o600)).unwrap();
    symlink("private.html", lab.path("link.html")).unwrap();
    let being_read = fs::File::open(lab.path("private.html")).unwrap();

    lab.write("run/warnings.txt", "warning: new\n");
    lab.rubrium("report run --out link.html");
    assert!(io::read_to_string(being_read).unwrap() + "/dev/stdout\n" == first);
    assert!(fs::read_to_string(lab.path("private.html")).unwrap().contains("warning: new"));
    assert_eq!(fs::metadata(lab.path("private.html")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_sweep_is_compared_both_ways_while_it_runs_and_as_it_was_asked_to_be() {
    let lab = simulation();
    lab.rubrium("sweep small.toml --vary run.batch=2,4 --seeds 2 --metric answer_reward/mean --at end");
    let tables = || report(&lab, "runs/sweep")["comparisons"].as_array().unwrap().clone();
    let finished = tables();
    assert_eq!(column(&finished, "equal"), json!(["steps", "tokens", null]));
    assert_eq!(finished[2]["at"], "each run's end");

    // As the released version wrote it.
    let path = "runs/sweep/sweep.json";
    let mut manifest: Json = serde_json::from_slice(&fs::read(lab.path(path)).unwrap()).unwrap();
    let metrics = manifest.as_object_mut().unwrap().remove("metrics").unwrap();
    lab.write(path, &manifest.to_string());
    assert_eq!(tables(), finished);

    // As it is before the last run ends.
    fs::remove_file(lab.path(&format!("runs/sweep/{}/done", manifest["runs"][3]["folder"].as_str().unwrap()))).unwrap();
    lab.write(path, &with(with(manifest, "comparisons", json!([])), "metrics", metrics).to_string());
    let running = tables();
    assert_eq!(column(&running, "metric"), json!(["answer_reward/mean", "answer_reward/mean"]));
    assert_eq!(column(&running, "unfinished"), json!([1, 1]));
    assert_eq!(column(running[1]["rows"].as_array().unwrap(), "seeds"), json!([2, 1]));
}

#[test]
fn runs_that_differ_only_in_their_seeds_are_one_group() {
    let lab = Lab::new(&tasks(1));
    lab.run_in("all/a", &[]).unwrap();
    lab.run_in("all/b", &["run.seed=1"]).unwrap();
    lab.run_in("all/c", &["run.seed=2", "nodes.peers.threshold=0.5"]).unwrap();
    for arguments in ["all", "all/a all/b all/c ./all/a/../b"] {
        let page = report(&lab, arguments);
        let runs = page["runs"].as_array().unwrap();
        assert_eq!(column(runs, "seed"), json!([0, 1, 2]));
        assert!(runs[0]["group"] == runs[1]["group"] && runs[0]["group"] != runs[2]["group"]);
    }
}

#[test]
fn a_large_run_gives_a_sample_of_whole_tasks_and_counts_them_all() {
    let long = |id| with(task(id), "prompt", format!("{id} {}", "word ".repeat(6000)).into());
    let lab = Lab::new(&(0..40).map(long).chain([with(task("lost"), "fail", "skip".into())]).collect::<Vec<_>>());
    lab.run(&["run.epochs=2"]);
    let page = report(&lab, "run --megabytes 1");
    let detail = &page["runs"][0]["detail"];
    let shown = detail["training"]["shown"].as_array().unwrap();
    assert_eq!((&detail["training"]["logged"], &detail["criteria"]["counts"]["pooled"]), (&json!(82), &json!(80)));
    assert!((20..40).contains(&shown.len()), "{}", shown.len());
    assert!(shown.chunks(2).all(|visits| visits[0]["task"] == visits[1]["task"]));
    assert!(shown.iter().any(|episode| episode["dropped"].is_object()));
    assert!(shown.iter().all(|episode| lab.episodes().contains(episode)));
    assert!(fs::metadata(lab.path("run/report.html")).unwrap().len() < 1_400_000);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Playwright")]
fn the_page_works_in_a_browser() {
    let lab = eventful();
    lab.run_in("other", &["run.epochs=2", "run.seed=1"]).unwrap();
    // A role that this program lacks, and a trace whose critical path is known.
    let scenario = fs::read_to_string(lab.path("run/scenario.toml")).unwrap();
    lab.write("run/scenario.toml", &scenario.replace(r#"type = "consensus""#, r#"type = "foreign""#));
    lab.write(
        "other/scenario.toml",
        &fs::read_to_string(lab.path("run/scenario.toml")).unwrap().replace("[run]", "[run]\nseed = 1"),
    );
    let spans = [
        ("firing", "reasoner", 0, 0, 2),
        ("firing", "reasoner", 1, 0, 1),
        ("firing", "grade_base", 0, 2, 5),
        ("firing", "generator", 1, 1, 1),
        ("firing", "verifier", 1, 2, 6),
        ("commit", "commit", 0, 8, 2),
    ];
    let event = |(cat, name, slot, start, seconds): (&str, &str, u32, u32, u32)| {
        let (ts, dur, args) = (start * 1_000_000, seconds * 1_000_000, json!({ "step": 1, "slot": slot }));
        format!("{},\n", json!({ "ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args }))
    };
    lab.write("run/trace.json", &format!("[\n{}{{\"ph\":", spans.map(event).concat()));
    lab.rubrium("report run other --out trained.html");

    lab.run_in("scored", &["remove=['nodes.learner', 'nodes.memory']", "remove=['run.data']"]).unwrap();
    lab.rubrium("report scored --out scored.html");

    lab.write("begun/scenario.toml", &scenario);
    lab.write("begun/metrics.jsonl", "");
    lab.rubrium("report begun --out begun.html");

    // Curves whose every point is known. One group has a seed that stopped early.
    let curves = [
        ("long", "[run]", &[0.0, 1.0, 0.0][..], 300),
        ("short", "[run]\nseed = 1", &[0.0, 1.0], 300),
        ("quick", "", &[0.5, 0.25], 400),
    ];
    for (name, scenario, values, tokens) in curves {
        let line = |(value, step): (&f64, u32)| json!({ "step": step, "a/mean": value, "a/prompt_tokens": tokens });
        lab.write(&format!("known/{name}/scenario.toml"), scenario);
        lab.write_tasks(&format!("known/{name}/metrics.jsonl"), &values.iter().zip(1..).map(line).collect::<Vec<_>>());
    }
    lab.write("known/quick/warnings.txt", &format!("warning: {HOSTILE}\n"));
    lab.rubrium("report known --out known.html");

    let simulation = simulation();
    let out = lab.path("swept.html");
    let sweep = "sweep small.toml --vary run.batch=2,9 --seeds 2 --set run.steps=8 --set eval.every=4";
    for at in ["tokens", "steps"] {
        lab.write(&format!("at-{at}.txt"), &simulation.rubrium(&format!("{sweep} --at {at}")));
    }
    simulation.rubrium(&format!("report runs/sweep --megabytes 1 --out {}", out.display()));

    let nested = crate::nested::lab();
    nested.run(&[]);
    nested.rubrium(&format!("report run --out {}", lab.path("nesting.html").display()));

    let says =
        json!([[agents::call("search", json!({ "query": HOSTILE })), agents::call("browse", json!({})), "Found."]]);
    let searching =
        agents::lab(&[with(agents::task("a", says), "passages", json!([HOSTILE]))], "tools.search.type = 'search'");
    searching.run(&[]);
    searching.rubrium(&format!("report run --out {}", lab.path("conversing.html").display()));

    browse("report.py", &lab);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Playwright")]
fn a_watched_page_follows_its_run_in_a_browser() {
    browse("watch.py", &simulation());
}

fn browse(script: &str, lab: &Lab) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(root.join(".venv/bin/python"));
    python.arg(root.join("tests/browser").join(script)).arg(lab.path("")).arg(env!("CARGO_BIN_EXE_rubrium"));
    let browsed = python.output().unwrap();
    assert!(browsed.status.success(), "{}", String::from_utf8_lossy(&browsed.stderr));
}
