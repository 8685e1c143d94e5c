//! Published weights of the newer families against transformers. They are 12 GB to fetch, and `make test-models` runs them.

use super::*;

fn assert_prompts_and_greedy_tokens_match(model: &str) {
    let turns = [
        ("system", "Be brief."),
        ("user", "Name a prime."),
        ("assistant", "7"),
        ("user", "Why is the sea salty?  En français.\n"),
    ];
    let conversation = turns.map(|(role, content)| ChatMessage::new(role, content));
    let cases = [&conversation[..], &conversation[3..]];
    // First, so that only one copy of the weights is in memory at a time.
    let expected: Vec<[Vec<u32>; 2]> =
        ask("greedy_ids", json!({ "model": model, "conversations": cases, "max_tokens": 16 }));

    let (tasks, runtime) =
        (LocalSet::new(), tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let spec = TorchSpec::deserialize(json!({ "weights": model, "dtype": "float32" })).unwrap();
    let policy = tasks.block_on(&runtime, spec.load_among(Load::default(), ProcessGroup::current())).unwrap();
    for (messages, [prompt, output]) in cases.into_iter().zip(expected) {
        let request = Request { purpose: Purpose::Chat { messages: messages.into() }, ..request(0, "") };
        let greedy = draw(1, json!({ "temperature": 0, "max_tokens": 16, "thinking": false }));
        let sample = tasks.block_on(&runtime, policy.sample(&request, &greedy)).unwrap().remove(0);
        println!("{model}: {:?}", sample.text);
        assert_eq!((&*ids(&sample).prompt, &ids(&sample).output), (&*prompt, &output));
    }
}

#[test]
#[ignore = "a large download"]
fn olmo2() {
    assert_prompts_and_greedy_tokens_match("allenai/OLMo-2-0425-1B-Instruct");
}

#[test]
#[ignore = "a large download"]
fn granite_moe() {
    assert_prompts_and_greedy_tokens_match("ibm-granite/granite-3.1-1b-a400m-instruct");
}

#[test]
#[ignore = "a large download"]
fn smollm3() {
    assert_prompts_and_greedy_tokens_match("HuggingFaceTB/SmolLM3-3B");
}
