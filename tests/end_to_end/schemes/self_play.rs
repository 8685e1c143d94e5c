//! The schemes in which models write tasks, judge themselves, or revise.

use std::fs;

use rubrium::Loss;
use serde_json::{Value as Json, json};

use crate::{
    recompute::assert_recomputed,
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, column},
};

const SCHEMES: [&str; 6] = ["multi-agent-evolve", "r-zero", "self-rewarding", "rubric-arm", "ruler", "critique-revise"];

fn question(text: &str) -> String {
    format!("<question>{text}</question>")
}

/// An independent script works out the same, where there is a Python to run it.
/// The sizes of the groups in each update.
fn group_sizes() -> Vec<Vec<usize>> {
    NOTES.take().updates.iter().map(|update| update.groups.iter().map(Vec::len).collect()).collect()
}

#[test]
fn r_zero_pays_the_challenger_for_doubt_and_the_solver_for_the_majority_in_turn() {
    let boxed = |finals: &str| {
        Vec::from_iter(finals.chars().map(|c| if c == '?' { "Hm.".into() } else { format!("So \\boxed{{{c}.0}}") }))
    };
    let task = json!({
        "prompt": "Arithmetic",
        "questions": [question("What is the sum of two and two?"), question("Name a prime."), question("What is the sum of two and six?"), "I can't."],
        "What is the sum of two and two?": boxed("44444"), "Name a prime.": boxed("2332?"), "What is the sum of two and six?": boxed("98878"),
    });
    let more =
        "run.steps = 2\n[nodes]\nsolver.n = 5\ntrain_challenger.when = 'step == 1'\ntrain_solver.when = 'step == 2'";
    let lab = Lab::of("r-zero", &[task], more);
    lab.run(&[]);
    let [first, second] = &lab.episodes()[..] else { panic!() };
    // The majorities have 1, 0.4 and 0.6, and the two sums are half of the group.
    assert_to_four_decimals(&first["rewards"]["challenger_reward"]["rewards"], &[-0.5, 0.15, -0.1, -1.25]);
    assert_to_four_decimals(&first["advantages"]["train_challenger"]["tasks"], &[-0.1416, 1.0854, 0.6135, -1.5574]);
    let nested = second["nested"].as_array().unwrap();
    assert_eq!(column(nested, "task"), json!(["row-1/challenger/0", "row-1/challenger/1", "row-1/challenger/2"]));
    assert_eq!(nested[0]["rewards"]["solver_reward"]["rewards"], json!([null, null, null, null, null]));
    assert_to_four_decimals(&nested[1]["rewards"]["solver_reward"]["rewards"], &[1.0, 0.1, 0.1, 1.0, 0.0]);
    assert_to_four_decimals(
        &nested[2]["advantages"]["train_solver"]["answers"],
        &[-1.2247, 0.8165, 0.8165, -1.2247, 0.8165],
    );
    assert_eq!(group_sizes(), [vec![4], vec![0, 5, 5]]);
    assert_recomputed(&lab);
}

#[test]
fn multi_agent_evolve_banks_good_tasks_and_trains_all_three_roles() {
    let task = json!({
        "prompt": "Anything", "replies": ["7", "Well...", "3", "11"],
        "questions": [question("Good") + " rated 9", question("Poor") + " rated 3", "None, rated 0", question("Good") + " rated 9"],
        "Good": ["rated 9", "rated 0", "rated 0", "rated 0", "rated 0"], "Poor": ["rated 0", "rated 0", "rated 0", "rated 0", "rated 0"],
    });
    let lab = Lab::of("multi-agent-evolve", &[task], "run.steps = 2");
    let state = lab.run(&[]);
    assert_eq!(Vec::from_iter(state.banks["questions"][""].tasks().map(|task| &task.question)), ["Good"]);
    let second = &lab.episodes()[1];
    // (1 + 0.8 + 1)/3, and (1/3 + 0 + 1)/3, since a poor task earns nothing for being hard.
    assert_to_four_decimals(&second["rewards"]["proposer_reward"]["rewards"], &[0.9333, 0.4444, 0.0, 0.9333]);
    let drawn = &second["nested"][0];
    assert_eq!((&drawn["task"], &drawn["question"]), (&json!("row-1/drawn/0"), &json!("Good")));
    assert_to_four_decimals(&drawn["rewards"]["solver_reward"]["rewards"], &[1.0, 0.5, 0.5, 0.5]);
    assert_to_four_decimals(&drawn["advantages"]["learner"]["answers"], &[1.732, -0.5773, -0.5773, -0.5773]);
    assert_to_four_decimals(&drawn["advantages"]["learner"]["verdicts"], &[1.0, -1.0, 1.0, -1.0].repeat(4));
    let notes = NOTES.take();
    let posed = notes
        .prompts
        .iter()
        .filter(|(node, _)| node == "proposer")
        .map(|(_, turns)| turns[0].content.contains("\nGood\n"));
    assert_eq!(Vec::from_iter(posed), [false, true]);
    assert_eq!(Vec::from_iter(notes.updates.iter().map(|update| update.groups.len())), [1, 6]);
    assert_recomputed(&lab);
}

#[test]
fn self_rewarding_pairs_the_best_with_the_worst_and_drops_a_tie() {
    let task = |id, ratings: [u8; 4]| json!({ "id": id, "prompt": id, "answers": ratings.map(|rating| format!("rated {rating}")) });
    let lab = Lab::of("self-rewarding", &[task("split", [3, 5, 1, 5]), task("tied", [2; 4])], "");
    lab.run(&[]);
    let split = lab.episodes().into_iter().find(|episode| episode["task"] == "split").unwrap();
    assert_to_four_decimals(&split["rewards"]["reward"]["rewards"], &[0.6, 1.0, 0.2, 1.0]);
    assert_eq!(split["advantages"]["learner"]["answers"], json!([0.0, 1.0, -1.0, 0.0]));
    let [update] = &NOTES.take().updates[..] else { panic!() };
    let halves = Vec::from_iter(update.groups.iter().flatten().map(|(ids, sign)| (ids.output[0], *sign)));
    assert_eq!((update.loss, halves, update.kl.as_ref().unwrap().weight), (Loss::Dpo, vec![(1, 1.0), (2, -1.0)], 0.1));
    assert_eq!(lab.metrics()[0]["learner/answers/tied_share"], 0.5);
}

#[test]
fn rubric_arm_pays_the_judge_for_the_winner_in_either_place_and_the_writer_for_the_judge() {
    let reply = |place: u8| json!({ "reasoning": "", "verdict": place.to_string() }).to_string();
    let proposals = ["+1: helps 10", "+1: misleads 01", "Well?", "+1: helps too 10"];
    let task = json!({
        "prompt": "Which?", "chosen": "answer 0", "rejected": "answer 1",
        "proposals": vec![proposals; 4], "replies": [reply(1), reply(2), reply(2), "Both."],
    });
    let lab = Lab::of(
        "rubric-arm",
        &[task],
        "run.steps = 4\nnodes.train_judge.when = 'step < 4'\nnodes.train_generator.when = 'step == 4'",
    );
    lab.run(&[]);
    let (episodes, notes) = (lab.episodes(), NOTES.take());
    assert_eq!(episodes[3]["rewards"]["rubric_reward"]["rewards"], json!([1.0, 0.0, 0.0, 1.0]));
    assert_to_four_decimals(&episodes[3]["advantages"]["train_generator"]["rubrics"], &[1.0, -1.0, -1.0, 1.0]);
    let mut places = Vec::new();
    // Each step asks three questions for verdicts, and then the same three for replies.
    let asked = Vec::from_iter(notes.prompts.iter().filter(|(node, _)| node == "grader"));
    for (episode, asked) in episodes.iter().zip(asked.chunks(6)) {
        let rewards = episode["rewards"]["judge_reward"]["rewards"].as_array().unwrap();
        for (rewards, (_, turns)) in rewards.chunks(4).zip(&asked[3..]) {
            let is_first = turns[0].content.contains("Answer 1:\n<answer>\nanswer 0");
            assert_eq!(
                json!(rewards),
                if is_first { json!([2.0, 1.0, 1.0, 0.0]) } else { json!([1.0, 2.0, 2.0, 0.0]) }
            );
            places.push(is_first);
        }
    }
    assert!(places.len() == 12 && places.contains(&true) && places.contains(&false));
    assert_eq!(Vec::from_iter(notes.updates.iter().map(|update| update.groups.len())), [3, 3, 3, 1]);
    assert_recomputed(&lab);
}

#[test]
fn ruler_rates_a_group_in_one_call_with_the_task_shown_once() {
    let task = json!({ "prompt": "The task itself", "answers": ["rated 2", "rated 9", "rated 4", "rated 5"] });
    let lab = Lab::of("ruler", &[task], "nodes.reasoner.n = 4");
    lab.run(&[]);
    let episode = &lab.episodes()[0];
    assert_to_four_decimals(&episode["rewards"]["reward"]["rewards"], &[0.2, 0.9, 0.4, 0.5]);
    assert_to_four_decimals(&episode["advantages"]["learner"]["answers"], &[-1.1767, 1.5689, -0.3922, 0.0]);
    let asked = Vec::from_iter(NOTES.take().prompts.into_iter().filter(|(node, _)| node == "grader"));
    let [(_, turns)] = &asked[..] else { panic!("{asked:?}") };
    assert_eq!(["The task itself", "<answer>"].map(|part| turns[0].content.matches(part).count()), [1, 4]);
}

#[test]
fn critique_revise_shows_each_its_own_draft_and_pays_a_critique_for_the_gain() {
    let task = json!({
        "prompt": "Why?", "rubric": ["first 1011", "second 0001"],
        "critic": ["Add more.", "Start again.", "Fine."], "reviser": ["answer 3", "answer 3", "answer 1"],
    });
    let lab = Lab::of("critique-revise", &[task], "nodes.reasoner.n = 3");
    lab.run(&[]);
    let episode = &lab.episodes()[0];
    // The drafts score 0.5, 0 and 0.5, and their revisions 1, 1 and 0.
    assert_eq!(episode["rewards"]["critic_reward"]["rewards"], json!([0.5, 1.0, -0.5]));
    assert_to_four_decimals(&episode["advantages"]["learner"]["critiques"], &[0.2673, 1.069, -1.3363]);
    assert_to_four_decimals(
        &episode["advantages"]["learner"]["revisions"],
        &[1.0, 1.0, -2.0].map(|value: f64| (value / 2.0_f64.sqrt() * 1e4).round() / 1e4),
    );
    let prompts = NOTES.take().prompts;
    let of = |name: &str| {
        Vec::from_iter(prompts.iter().filter(|(node, _)| node == name).map(|(_, turns)| &turns[0].content))
    };
    assert_mentions(of("critic")[1], &["<draft>\nanswer 1\n", "short of: first 1011", "short of: second 0001"]);
    assert!(!of("critic")[0].contains("first 1011"));
    assert_mentions(of("reviser")[1], &["<draft>\nanswer 1\n", "<critique>\nStart again.\n"]);
    assert_recomputed(&lab);
}

#[test]
fn each_is_a_short_file_that_learns_in_simulation() {
    for scheme in SCHEMES {
        let text =
            fs::read_to_string(format!("{}/scenarios/self-play/{scheme}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert!(text.lines().count() <= 50 && !text.contains("python"), "{scheme}");
        let lab = Lab::new(&[]);
        lab.rubrium(&format!("run {scheme}+simulated --set run={{batch=4,steps=22}} --out run"));
        let learners = lab.metrics().into_iter().flat_map(|step| step.as_object().unwrap().clone());
        let learnt = learners.filter(|(name, norm)| name.ends_with("/grad_norm") && norm.as_f64() > Some(0.0)).count();
        assert!(learnt >= 20, "{scheme}: {learnt}");
        assert_recomputed(&lab);
        assert_mentions(&lab.rubrium(&format!("run {scheme}+simulated --dry-run")), &["Task `"]);
    }
}

#[test]
fn a_formula_that_leaves_samples_out_is_warned_of_only_if_it_leaves_out_nearly_all() {
    let run = |more: &str| {
        let lab = Lab::new(&[]);
        let output = lab.command(&format!("run r-zero+simulated --set run.steps=7 --out run {more}")).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(!run("").contains("warning"));
    assert_mentions(&run("--set nodes.solver_reward.formula=none"), &["had no reward", "The formula gave them `none`"]);
}

#[test]
fn a_trained_challenger_keeps_the_solver_near_a_half_where_a_frozen_one_lets_it_rise() {
    let success = |challenger_rate: f64| {
        let lab = Lab::new(&[]);
        lab.write("scenario.toml", "extends = 'r-zero+simulated'\nrun = { batch = 8, steps = 400, seed = 1 }");
        lab.run(&[&format!("nodes.train_challenger.learning_rate={challenger_rate}")]);
        // A simulated solver is right if it ends with 0.
        let rate = |episodes: &[Json]| {
            let nested = episodes.iter().flat_map(|episode| episode["nested"].as_array().into_iter().flatten());
            let answers = Vec::from_iter(nested.flat_map(|nested| nested["answers"].as_array().unwrap()));
            answers.iter().filter(|answer| answer["text"].as_str().unwrap().ends_with("{0}")).count() as f64
                / answers.len() as f64
        };
        Vec::from_iter(lab.episodes().chunks(8 * 80).map(rate))
    };
    let (trained, frozen) = (success(1e-5), success(0.0));
    println!("trained: {trained:.2?}, frozen: {frozen:.2?}");
    assert!(trained.iter().all(|rate| (rate - 0.5).abs() < 0.1), "{trained:?}");
    assert!(frozen[0] < 0.6 && frozen[4] > 0.8, "{frozen:?}");
}

#[test]
#[ignore = "takes minutes"]
fn real_models_take_two_steps_of_each() {
    let question = r#"start: "<question>What is " /[0-9] (plus|times) [0-9]/ "?</question>""#;
    let small = "models.judge.weights = 'HuggingFaceTB/SmolLM2-135M-Instruct'";
    let settings = [
        format!("nodes.proposer.grammar = '{question}'\nnodes.is_good.formula = 'true'\nnodes.trial.n = 2"),
        format!(
            "[nodes]\nchallenger.grammar = '{question}'\nsolver.grammar = 'start: \"\\\\boxed{{\" /[0-9]/ \"}}\"'\n\
             solver.sampling.temperature = 2\ntrain_challenger.when = 'step == 1'\ntrain_solver.when = 'step == 2'"
        ),
        String::new(),
        "nodes.train_judge.when = 'step == 1'\nnodes.train_generator.when = 'step == 2'\neval.max_tasks = 2".into(),
        format!("{small}\nnodes.grader.reasoning = false\nnodes.reasoner.n = 4\nnodes.grader.temperature = 1"),
        format!("{small}\nnodes.reasoner.n = 4\nnodes.grader.temperature = 1"),
    ];
    for (scheme, more) in SCHEMES.into_iter().zip(settings) {
        let (lab, base) =
            (Lab::new(&[]), if scheme == "rubric-arm" { "rubric-arm-small".into() } else { format!("{scheme}+small") });
        lab.write("scenario.toml", &format!("extends = '{base}'\nrun.steps = 2\n{more}"));
        lab.rubrium("run scenario.toml --out run");
        for step in lab.metrics().iter().filter(|step| step["step"] != 0) {
            let norms =
                Vec::from_iter(step.as_object().unwrap().iter().filter(|(name, _)| name.ends_with("/grad_norm")));
            println!("{scheme}, step {}: {norms:?}", step["step"]);
            assert!(step["dropped"] == 0 && norms.iter().any(|(_, norm)| norm.as_f64() > Some(0.0)));
        }
    }
}
