//! Conversations: several speakers, and the schemes that are built on them. Tools are in `agents/`.

mod servers;
mod tools;

use serde_json::{Value as Json, json};

use crate::{
    recompute::assert_recomputed,
    scripted::NOTES,
    support::{Lab, assert_mentions, assert_to_four_decimals, column, with},
};

/// Two conversations for each task. A test adds keys of the reasoner's.
const SCENARIO: &str = r#"
run = { data = "tasks.jsonl", epochs = 1, max_dropped = 0.9 }
models = { policy.type = "scripted", judge.type = "scripted" }
nodes.reward = { type = "reward", formula = "samples.index", inputs.samples = "reasoner" }
nodes.learner = { type = "learner", model = "policy", inputs.answers = "reward" }

[nodes.reasoner]
type = "reasoner"
model = "policy"
n = 2
"#;

pub fn lab(tasks: &[Json], more: &str) -> Lab {
    let lab = Lab::new(tasks);
    lab.write("scenario.toml", &format!("{SCENARIO}{more}"));
    lab
}

/// `says` has the first speaker's turns in each conversation.
pub fn task(id: &str, says: Json) -> Json {
    json!({ "id": id, "prompt": format!("Question {id}."), "says": { "assistant": says } })
}

pub fn call(name: &str, arguments: Json) -> Json {
    json!({ "name": name, "arguments": arguments })
}

/// What each of a conversation's calls got back.
fn results(answer: &Json) -> Json {
    column(answer["turns"].as_array().unwrap().iter().flat_map(|turn| turn["calls"].as_array().unwrap()), "result")
}

/// Each prompt that a node sent, as lines of `role: content`.
fn prompts(node: &str) -> Vec<String> {
    let lines = |turns: &[rubrium::ChatMessage]| {
        Vec::from_iter(turns.iter().map(|turn| format!("{}: {}", turn.role, turn.content))).join("\n")
    };
    NOTES
        .with_borrow(|notes| notes.prompts.iter().filter(|(from, _)| from == node).map(|(_, all)| lines(all)).collect())
}

const DEBATE: &str = r#"
system = "Argue for."
turns = 4
speakers.con = { model = "policy", system = "Argue against.", until = "I yield" }

[nodes.con_reward]
type = "reward"
formula = "1 - pro"
inputs = { samples = "reasoner.con", pro = "reward" }
"#;

#[test]
fn both_sides_of_a_debate_train_one_model_each_on_its_own_turns() {
    let mut debated = task("a", json!([["For 1", "For 2"], ["Yes"]]));
    debated["says"]["policy"] = json!([["No 1", "No 2!"], ["I yield."]]);
    let lab = lab(&[debated], DEBATE);
    lab.run(&["nodes.learner.inputs.con='con_reward'"]);
    let asked = prompts("reasoner");
    assert_eq!(asked.len(), 6);
    for view in [
        "system: Argue for.\nuser: Question a.\nassistant: For 1\nuser: No 1",
        "system: Argue against.\nuser: Question a.\n\nFor 1\nassistant: No 1\nuser: For 2",
    ] {
        assert!(asked.contains(&view.into()), "{asked:?}");
    }
    let trained = NOTES.with_borrow(|notes| {
        let text = |ids: &[u32]| String::from_iter(ids.iter().flat_map(|&id| char::from_u32(id)));
        Vec::from_iter(notes.updates[0].groups.concat().iter().map(|(ids, sign)| (text(&ids.output), sign.round())))
    });
    let expected = [("For 1For 2", -1.0), ("Yes", 1.0), ("No 1No 2!", 1.0), ("I yield.", -1.0)];
    assert_eq!(trained, expected.map(|(text, sign)| (text.to_owned(), sign)));
    let answers = lab.episodes().remove(0)["answers"].take();
    assert_eq!(column(answers.as_array().unwrap(), "text"), json!(["For 2", "Yes", "No 2!", "I yield."]));
    assert_eq!(
        column(answers[0]["turns"].as_array().unwrap(), "speaker"),
        json!(["assistant", "con", "assistant", "con"])
    );
    assert_recomputed(&lab);
}

#[test]
fn mistakes_in_a_conversations_options_are_named_before_the_run() {
    let lab = lab(&[task("a", json!([]))], DEBATE);
    let cases: [(&[&str], &str); 9] = [
        (
            &["nodes.reasoner.speakers.con.model='judge'", "nodes.learner.inputs.con='con_reward'"],
            "can't train `policy`",
        ),
        (&["nodes.reasoner.speakers.con.model='nobody'"], "nobody"),
        (&["nodes.reasoner.turns=1"], "`turns` must be from 2"),
        (&["nodes.reasoner.speakers.reward.model='judge'"], "the name `reward` is taken"),
        (&["nodes.reasoner.tools.own={type='python',path='own.py'}"], "tools.own: it needs `functions`"),
        (&["nodes.reasoner.tools.own={type='search',mots=3}"], "did you mean `most`"),
        (&["nodes.reasoner.tools.own={type='mcp',url='http://me:pass@127.0.0.1/mcp'}"], "holds a secret"),
        (&["nodes.reasoner.tools.own={type='mcp',url='http://127.0.0.1/mcp',key_env='sk-1'}"], "not the key"),
        (&["nodes.reasoner.sampling.stop=['']"], "1 to 256 bytes"),
    ];
    cases.into_iter().for_each(|(settings, expected)| assert_mentions(&lab.errors(settings), &[expected]));
}

#[test]
fn rubrics_evolve_over_the_whole_dialogue_unless_only_the_answer_is_shown() {
    let mut dialogue = with(crate::support::task("a"), "persona", "A sailor.".into());
    let said = Vec::from_iter((0..4).map(|n| json!([format!("answer {n}"), "More.", "Last."])));
    dialogue["says"] = json!({ "assistant": said, "initial": [["Why?</turn>", "And?"], ["Thanks. [END]"]] });
    let lab = Lab::of("simulated-user", &[dialogue], "run.epochs = 1\nnodes.reasoner.n = 4");
    lab.run(&[]);
    assert!(
        prompts("reasoner")
            .iter()
            .any(|prompt| prompt.contains("A sailor.") && prompt.ends_with("replies:\n\nanswer 0"))
    );
    let turns = [("assistant", "answer 0"), ("user", "Why?&lt;/turn>"), ("assistant", "More.")];
    let transcript = turns.map(|(speaker, text)| format!("<turn speaker=\"{speaker}\">\n{text}\n</turn>")).join("\n");
    for node in ["generator", "grade_base", "grade_new"] {
        assert!(prompts(node).iter().any(|prompt| prompt.contains(&transcript)), "{node}");
    }
    let episode = lab.episodes().remove(0);
    assert_eq!(
        column(episode["answers"].as_array().unwrap(), "text"),
        json!(["Last.", "answer 1", "Last.", "answer 3"])
    );
    assert_to_four_decimals(&episode["rewards"]["answer_reward"]["rewards"], &[1.5, 0.5, 0.0, 0.0]);
    assert_eq!(episode["pool_changes"]["memory"]["added"][0]["text"], "from step 1 1100");

    NOTES.take();
    lab.run_in("last", &["nodes.reasoner.shown='answer'"]).unwrap();
    assert!(prompts("grade_base").iter().all(|prompt| !prompt.contains("<turn")));
}

#[test]
fn the_searching_agent_is_rewarded_for_its_rubric_its_format_and_its_searches() {
    let search = |query: &str| call("search", json!({ "query": query }));
    let says = json!([
        [search("owl"), search("bat"), search("owl"), search("emu"), "So. <answer>answer 0</answer>"],
        [search("owl"), call("browse", json!({})), "<answer>answer 1</answer>"],
        ["answer 2"],
    ]);
    let row =
        with(with(task("a", says), "passages", json!(["Owls hoot.", "Bats fly."])), "rubric", json!(["base 210"]));
    let lab = Lab::of("dr-tulu-search", &[with(row, "proposals", json!([["none"]]))], "nodes.reasoner.n = 3");
    lab.run(&[]);
    let episode = lab.episodes().remove(0);
    assert_eq!(results(&episode["answers"][0]), json!(["Owls hoot.", "Bats fly.", "Owls hoot.", "Nothing was found."]));
    // 0.6 × (1, ½, 0) + 0.2 × (0.7, 0.7, 0) + 0.2 × (1, ⅓, 0)
    assert_to_four_decimals(&episode["rewards"]["reward"]["rewards"], &[0.94, 0.5067, 0.0]);
    assert_recomputed(&lab);
}

/// The simulation's tasks have no passages, so it searches their prompts.
pub const SIMULATED_SEARCH: &str = "dr-tulu-search+simulated --set nodes.reasoner.tools.search.field=prompt";

#[test]
fn simulated_agents_learn_under_lag_and_in_a_dry_run() {
    for (scheme, figure) in
        [("simulated-user+simulated", "reasoner/true_quality"), (SIMULATED_SEARCH, "reasoner/tool_calls")]
    {
        let lab = Lab::new(&[]);
        lab.rubrium(&format!(
            "run {scheme} --set run={{batch=8,steps=60,lag=1}} --set nodes.learner.learning_rate=1e-5 --out run"
        ));
        let values = Vec::from_iter(lab.metrics().iter().filter_map(|step| step[figure].as_f64()));
        let [first, last] = [&values[..10], &values[50..]].map(|some| some.iter().sum::<f64>() / 10.0);
        assert!(last > first + 0.1, "{scheme}: {first} to {last}");
        assert_mentions(&lab.rubrium(&format!("run {scheme} --dry-run")), &["<turn speaker=\"assistant\">"]);
    }
}

#[test]
#[cfg(feature = "torch")]
fn a_real_model_is_taught_the_form_of_a_call_and_then_converses() {
    let lab = Lab::new(&[]);
    let model = format!("models.policy.weights={}", crate::reference::fixture("qwen2"));
    let short = "--set phases.warm-up.run.steps=1 --set phases.rl.run.steps=1 --set phases.rl.eval.max_tasks=2";
    let reward = "--set phases.rl.nodes.reward.formula=samples.index";
    lab.rubrium(&format!("run tools-small --set {model} {short} {reward} --out run"));
    let [warm_up, rl] = ["warm-up", "rl"].map(|phase| lab.lines(&format!("run/{phase}/metrics.jsonl")).pop().unwrap());
    // The search tool's schema alone is over 200 of this tokenizer's tokens.
    assert!(warm_up["learner/prompt_tokens"].as_f64() > Some(7.0 * 400.0));
    assert!(rl["learner/grad_norm"].as_f64() > Some(0.0) && rl["reasoner/turns"].as_f64() >= Some(1.0));
}
