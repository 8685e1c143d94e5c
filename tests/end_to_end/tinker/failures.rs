//! A Tinker server that fails, is lost, or is not to be trusted with a key.

use std::{
    collections::HashSet,
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicIsize, Ordering::SeqCst},
    },
};

use serde_json::json;

use super::{
    adapters,
    fake::{Fake, Habits, reply, tar},
    lab,
};
use crate::{http, support::assert_mentions, survival::start_until};

fn undisturbed(more: &str) -> Vec<f32> {
    let lab = lab(4);
    lab.run(&[&Fake::start(Habits::default()).serves("policy"), more]);
    adapters(&lab.path("run/model"))
}

#[test]
fn no_update_is_applied_twice_though_answers_are_lost() {
    let seen = Mutex::new((HashSet::new(), 0));
    let server = Fake::behind(Habits::default(), move |request, answer| {
        let (seen, count) = &mut *seen.lock().unwrap();
        let is_training = ["forward_backward", "optim_step"].iter().any(|path| request.path.ends_with(path));
        *count += 1;
        match () {
            () if is_training && seen.insert(request.body.clone()) => drop(answer()),
            () if request.path.contains("save_weights") && *count % 3 == 0 => drop(answer()),
            () if request.path.ends_with("retrieve_future") && *count % 7 == 0 => return Some(reply(408, json!({}))),
            () if *count % 11 == 0 => return Some(reply(503, json!({}))),
            () => return Some(answer()),
        }
        None
    });
    let lab = lab(4);
    lab.run(&[&server.serves("policy")]);
    assert_eq!(adapters(&lab.path("run/model")), undisturbed("run.steps=4"));
}

#[test]
fn a_server_that_is_lost_at_any_call_leaves_a_run_that_resumes_exactly() {
    let expected = undisturbed("run.steps=4");
    // The calls that it answers, once the second step's sampling has begun.
    for answered in (0..40).step_by(3) {
        let (left, sampled) = (Arc::new(AtomicIsize::new(answered)), AtomicIsize::new(0));
        let shared = left.clone();
        let server = Fake::behind(Habits::default(), move |request, answer| {
            let is_sampling = String::from_utf8_lossy(&request.body).contains(r#""max_tokens":16"#);
            let has_begun = sampled.fetch_add(is_sampling.into(), SeqCst) >= 5;
            (!has_begun || shared.fetch_sub(1, SeqCst) > 0).then(answer)
        });
        let (lab, policy) = (lab(4), server.serves("policy"));
        let error = format!("{:#}", lab.run_in("run", &[&policy, "models.policy.retries=0"]).unwrap_err());
        assert_mentions(&error, &["can't reach", "is saved, and --resume goes on from it"]);
        // The lost run's model still takes the server's only place.
        assert_eq!(server.state().models.len(), 1);
        left.store(isize::MAX, SeqCst);
        lab.run(&[&policy]);
        assert_eq!((adapters(&lab.path("run/model")), lab.metrics().len()), (expected.clone(), 4), "{answered}");
    }
}

#[test]
fn a_killed_run_resumes_exactly_unless_the_server_has_lost_its_state() {
    let (lab, server) = (lab(4), Fake::start(Habits::default()));
    let run =
        format!("run scenario.toml --out run --resume --set {} --set run.checkpoint_every=2", server.serves("policy"));
    let (mut child, _progress) = start_until(&lab, &format!("{run} --set run.steps=999"), " 3/");
    child.kill().unwrap();
    child.wait().unwrap();
    let steps = format!("run.steps={}", lab.metrics().len() + 2);

    let kept = std::mem::take(&mut server.state().checkpoints);
    assert_mentions(&lab.rubrium_fails(&format!("{run} --set {steps}")), &["must still have tinker://"]);
    server.state().checkpoints = kept;
    lab.rubrium(&format!("{run} --set {steps}"));
    assert_eq!(adapters(&lab.path("run/model")), undisturbed(&steps));
}

#[test]
fn a_failed_sample_drops_its_episode_and_is_never_a_reward() {
    let sampled = AtomicIsize::new(0);
    let server = Fake::behind(Habits::default(), move |request, answer| {
        let fails =
            String::from_utf8_lossy(&request.body).contains(r#""max_tokens":16"#) && sampled.fetch_add(1, SeqCst) == 2;
        Some(if fails { reply(400, json!({ "detail": "an engine died" })) } else { answer() })
    });
    let lab = lab(4);
    lab.run(&[&server.serves("policy"), "run.max_dropped=0.5"]);
    let dropped =
        Vec::from_iter(lab.episodes().iter().map(|episode| episode.to_string()).filter(|line| line.contains("died")));
    assert!(
        dropped.len() == 1 && dropped[0].contains("server_failed") && !dropped[0].contains("\"rewards\""),
        "{dropped:?}"
    );
}

#[test]
fn a_key_goes_only_to_its_server_and_an_archive_only_into_its_folder() {
    const KEY: &str = "tml-hunter2";
    let storage = http::serve(|request| {
        let files = tar(&[("../../model.safetensors", request.header("x-api-key").as_bytes())]);
        Some((200, String::new(), files))
    });
    let server = Fake::behind(Habits::default(), move |request, answer| {
        Some(match request.header("x-api-key") {
            KEY if request.path.ends_with("archive") => (302, format!("location: http://{storage}/\r\n"), Vec::new()),
            KEY => answer(),
            other => reply(401, json!({ "detail": format!("the key `{other}` is wrong") })),
        })
    });
    let (lab, run) = (lab(4), format!("run scenario.toml --out run --resume --set {}", server.serves("policy")));
    let refused = lab.command(&run).env("TINKER_API_KEY", "tml-secret").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&refused.stderr), &["401: the key `[key]` is wrong"]);
    let named = format!("{run} --set models.policy.key_env=MY_KEY");
    assert_mentions(&lab.rubrium_fails(&named), &["MY_KEY is not set"]);
    assert!(lab.command(&named).env("MY_KEY", KEY).output().unwrap().status.success());
    assert_eq!(fs::read(lab.path("run/model/model.safetensors")).unwrap(), b"");
}
