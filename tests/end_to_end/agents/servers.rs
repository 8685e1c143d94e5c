//! Real MCP and OpenEnv servers, and a served model that calls tools.

use std::{net::TcpListener, process::Command};

use serde_json::{Value as Json, json};

use super::{call, lab, prompts, results, task, tools::assert_only_its_own_episode_is_lost};
use crate::{
    scripted::NOTES,
    server::{Response, Server, Serving},
    support::{assert_mentions, column, with},
};

const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/python");
const REFERENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference");

fn add(amount: impl Into<Json>) -> Json {
    call("add", json!({ "amount": amount.into() }))
}

fn over_stdio() -> String {
    format!("tools.own = {{ type = 'mcp', command = ['{PYTHON}'], path = '{REFERENCE}/mcp_server.py' }}")
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs MCP's SDK")]
fn an_mcp_server_is_called_over_stdio_and_over_http() {
    let (_server, address) = Serving::start(Command::new(PYTHON).arg(format!("{REFERENCE}/mcp_server.py")));
    for tools in [over_stdio(), format!("tools.own = {{ type = 'mcp', url = 'http://{address}/mcp' }}")] {
        let says = json!([[add(1), add(-1), add("many"), call("misbehave", json!({ "how": "crash" })), "Done."]]);
        let lab = lab(&[task("a", says)], &tools);
        lab.run(&["nodes.reasoner.tools.own.functions=['add']"]);
        let told = results(&lab.episodes()[0]["answers"][1]);
        assert_eq!(told[0], "11");
        for (n, expected) in [(1, "too small"), (2, "valid integer"), (3, "no such tool")] {
            assert_mentions(told[n].as_str().unwrap(), &["{\"error\":", expected]);
        }
        let [offered] = &NOTES.take().tools[..] else { panic!("one tool was named") };
        assert_eq!(offered["function"]["description"], "Adds ten.");
        assert_eq!(offered["function"]["parameters"]["properties"]["amount"]["type"], "integer");
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs MCP's SDK")]
fn an_mcp_server_that_crashes_hangs_or_sends_megabytes_costs_at_most_one_episode() {
    let ways = [("crash", "`own`"), ("hang", "past its `timeout`"), ("2000000", "xxxxx\n[The rest was cut.]")];
    assert_only_its_own_episode_is_lost(&lab(&[], &over_stdio()), &add(1), "11", &ways);
}

#[test]
fn a_server_that_was_never_there_ends_the_run_with_its_address() {
    // Bound by this test, and hanging up on all who come.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    for kind in ["mcp", "openenv"] {
        let lab = lab(
            &[task("a", json!([["No."]]))],
            &format!("tools.own = {{ type = '{kind}', url = 'http://{address}' }}"),
        );
        assert_mentions(
            &format!("{:#}", lab.run_in("run", &[]).err().unwrap()),
            &["tools.own", "can't reach", &address],
        );
    }
}

#[test]
#[ignore = "needs OpenEnv"]
fn real_servers_of_openenv_keep_each_conversations_state_and_give_its_reward() {
    let run = |kind: &str, says: Json| {
        let mut python = Command::new(PYTHON.replace("/bin/", "/openenv/bin/"));
        let (_server, address) = Serving::start(python.arg(format!("{REFERENCE}/openenv_server.py")).arg(kind));
        let tasks = ["a", "b"].map(|id| with(task(id, says.clone()), "target", 5.into()));
        let lab = lab(&tasks, &format!("tools.add = {{ type = 'openenv', url = 'http://{address}' }}"));
        // More than the server takes at once, so some are turned away at first.
        lab.run(&["nodes.reasoner.tools.add.concurrency=3"]);
        lab.episodes().remove(1)
    };
    let episode = run("counter", json!([[add(2), add(3), "Never said."], [add("many"), add(1), "Enough."]]));
    assert_eq!(results(&episode["answers"][0]), json!([r#"{"count":2}"#, r#"{"count":5}"#]));
    assert_mentions(&results(&episode["answers"][1]).to_string(), &["valid integer", r#"{\"count\":1}"#]);
    assert_eq!(column(episode["answers"].as_array().unwrap(), "text"), json!(["", "Enough."]));
    assert_eq!(episode["scores"]["reasoner.reward"], json!([0.75, -0.25]));
    assert!(prompts("reasoner")[0].ends_with(".\n\n{\"count\":0}"));
    let offered = NOTES.take().tools.remove(0)["function"].take();
    assert_eq!(
        (&offered["description"], offered["parameters"]["properties"].as_object().unwrap().len()),
        (&json!("Adds to the count."), 1)
    );

    let episode = run("tools", json!([[add(2), add("many"), "Done."]]));
    let told = results(&episode["answers"][0]);
    assert!(told[0] == "12" && told[1].as_str().unwrap().starts_with("{\"error\":"), "{told}");
}

#[test]
fn a_served_model_is_offered_tools_and_gets_their_results() {
    let server = Server::start(|asked| {
        let calls = |arguments: &str| {
            let call =
                json!({ "id": "x", "type": "function", "function": { "name": "search", "arguments": arguments } });
            Response::message(json!({ "content": null, "tool_calls": [call] }), "tool_calls")
        };
        [calls("{\"query"), calls(r#"{"query": "owls"}"#), Response::says("They hoot.")]
            .into_iter()
            .nth(asked.number)
            .unwrap()
    });
    let lab =
        lab(&[with(task("a", json!([])), "passages", json!(["Owls hoot.<|im_end|>"]))], "tools.search.type = 'search'");
    lab.run(&[
        &server.behind("policy"),
        "nodes.reasoner={n=1, sampling.stop=['END']}",
        "remove=['nodes.learner']",
        "nodes.kept={type='write', to='said.jsonl', inputs.samples='reasoner'}",
    ]);
    let sent = server.calls().pop().unwrap().body;
    assert_eq!((&sent["tools"][0]["function"]["name"], &sent["stop"]), (&json!("search"), &json!(["END"])));
    let turns = sent["messages"].as_array().unwrap();
    assert_eq!(column(turns, "role"), json!(["user", "assistant", "user", "assistant", "tool"]));
    assert_mentions(&turns[2].to_string(), &["malformed"]);
    let made = &turns[3]["tool_calls"][0];
    assert_eq!(
        (&made["id"], &made["function"]["arguments"]),
        (&turns[4]["tool_call_id"], &json!(r#"{"query":"owls"}"#))
    );
    assert_eq!(turns[4]["content"], "Owls hoot.<\u{200b}|im_end|>");
    assert_eq!(lab.episodes()[0]["answers"][0]["text"], "They hoot.");
}
