"""Times a step of four-turn tool conversations in Rubrium and in TRL, and what a slow tool adds to a rollout.

TRL needs a chat template that knows of tools, so the model is SmolLM2 under Qwen2.5's. It is first taught to make three
calls and then answer. Its queries and answers are random words, so no two conversations share more than their prompt.
Options that this script doesn't know go to trl_step.py.
"""

import argparse
import json
import os
import statistics
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from lookup_tool import lookup
from measure import HERE, SMALL_MODEL, Shape, Words, asking, run_rubrium, step_rubrium, step_trl, write_rows
from transformers import AutoConfig, AutoModelForCausalLM

TOOL = {"type": "python", "path": str(HERE / "lookup_tool.py"), "functions": ["lookup"]}
CALLS = 3
DELAY = 0.2


def save(model: Any, words: Words, folder: Path) -> str:
    words.tokenizer.chat_template = distribution("trl").read_text("../trl/chat_templates/qwen2_5.jinja")
    words.tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def question(words: Words) -> dict[str, Any]:
    return asking(f"Make three lookups, and then write about: {words.text(40)}")


def teach(words: Words, folder: Path) -> None:
    rows = []
    for _ in range(20):
        turns = question(words)["prompt"]
        for number in range(1, CALLS + 1):
            query = words.text(6)
            call = {"name": "lookup", "arguments": {"number": number, "query": query}}
            rows.append({"messages": [*turns, {"role": "assistant", "tool_calls": [call]}]})
            turns = [*rows[-1]["messages"], {"role": "tool", "content": lookup(number, query)}]
        rows.append({"messages": [*turns, {"role": "assistant", "content": words.text(24)}]})
    base = save(AutoModelForCausalLM.from_pretrained(SMALL_MODEL), words, folder / "base")
    (folder / "teach.toml").write_text(f"models.policy = {{ type = 'torch', weights = '{base}' }}")
    learner = {"type": "supervised", "model": "policy", "learning_rate": 3e-4}
    settings = {"run.batch": 4, **under("nodes.learner", learner), **under("nodes.learner.tools.own", TOOL)}
    run_rubrium(folder / "teach.toml", write_rows(folder / "worked.jsonl", rows), settings, folder / "taught")


def under(place: str, table: dict[str, Any]) -> dict[str, Any]:
    return {f"{place}.{key}": value for key, value in table.items()}


def compare(data: Path, model: str, steps: int, settings: dict[str, Any], extra: list[str]) -> None:
    shape = Shape(ragged=True)
    ours = step_rubrium(data, model, shape, steps, settings)
    # TRL's limit and its count of tokens include the results. Without micro-batches it needs over 24 GB.
    extra = ["--micro-batch", "2", "--cache", "dynamic", *extra]
    theirs = step_trl(data, model, Shape(ragged=True, tokens=512), steps, ["--tool-calls", str(CALLS), *extra])
    medians = []
    for name, run in [("Rubrium", ours), ("TRL", theirs)]:
        medians.append(statistics.median(run.each()[1:] or run.each()))
        every = zip(run.each(), run.each("reasoner/output_tokens"), run.each("reasoner/tool_calls"), strict=True)
        shown = ", ".join(
            f"{seconds:.1f} s, {tokens:.0f} tokens, {calls:.1f} calls" for seconds, tokens, calls in every
        )
        print(f"{name:8} {medians[-1]:6.2f} s {run.gigabytes:5.1f} GB   every step: {shown}")
    print(f"ratio    {medians[1] / medians[0]:6.2f}")


def wait(name: str, data: Path, model: str, settings: dict[str, Any]) -> None:
    """64 conversations, with a tool that answers at once and with one that doesn't."""
    seconds = []
    for delay in [0, DELAY]:
        os.environ["DELAY"] = str(delay)
        run = step_rubrium(data, model, Shape(8, 8, ragged=True), 2, settings | {"nodes.reward.formula": "0"})
        seconds.append(run.each("rollout_seconds")[-1])
    bound = seconds[0] + CALLS * DELAY
    print(f"{name}: {seconds[1]:.2f} s, against {seconds[0]:.2f} s and the waits: {seconds[1] / bound:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--keep", type=Path, help="a folder for the taught model, which is then taught only once")
    parser.add_argument("--only", choices=["step", "waits"])
    parser.add_argument("--steps", type=int, default=3, help="the first of several is not counted")
    options, extra = parser.parse_known_args()
    words = Words(SMALL_MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        data = write_rows(Path(scratch, "prompts.jsonl"), [question(words) for _ in range(16 + 2 * options.steps)])
        if not (folder / "taught/model").exists():
            teach(words, folder)
        model = str(folder / "taught/model")
        settings = {"nodes.reasoner.max_calls": CALLS, **under("nodes.reasoner.tools.own", TOOL)}
        if options.only != "waits":
            compare(data, model, options.steps, settings, extra)
        if options.only != "step":
            wait("SmolLM2", data, model, settings)
            # Where the model takes little time, the waits are most of it. A grammar has it call in every turn.
            shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
            config = AutoConfig.from_pretrained(SMALL_MODEL, num_hidden_layers=1, **shape)
            tiny = save(AutoModelForCausalLM.from_config(config), words, Path(scratch, "tiny"))
            start = json.dumps('<tool_call>{"name":"lookup","arguments":{"number":1,"query":"')
            grammar = f'start: {start} /[a-z]{{4}}/ "\\"}}}}"'
            wait("A tiny model", data, tiny, settings | {"nodes.reasoner.grammar": grammar})


if __name__ == "__main__":
    main()
