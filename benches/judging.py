"""Times the judging of a HealthBench-sized group against vLLM, and a whole GRPO step against TRL with that vLLM."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import vllm_judge
from measure import HERE, SMALL_MODEL, Shape, asking, read_rows, run_rubrium, step_trl, write_rows

GROUP = """
extends = "evaluate+stored"
remove = ["eval"]
models.judge.type = "torch"
nodes.grader.write = "calls.jsonl"
"""
STEP = """
extends = "grpo"
run.steps = 1
models.judge.type = "torch"
models.policy.sampling.ignore_eos = true
# As on the other side, every answer has a gradient whatever the judge says.
nodes.reward.formula = "score + samples.index"
"""
# About as long as the group's answers.
SHAPE = Shape(prompts=1, answers=8, tokens=160)


def rubrium(scenario: str, overlay: str, task: dict[str, Any], settings: dict[str, Any]) -> tuple[float, list[Any]]:
    """The step's seconds, and the calls that its grader wrote down."""
    with tempfile.TemporaryDirectory() as scratch:
        path, out = Path(scratch, "scenario.toml"), Path(scratch, "run")
        path.write_text(scenario)
        run = run_rubrium(Path(f"{path}{overlay}"), write_rows(Path(scratch, "tasks.jsonl"), [task]), settings, out)
        calls = out / "data/calls.jsonl"
        return run.each()[0], read_rows(calls) if calls.exists() else []


def prompts_of(calls: list[Any]) -> list[str]:
    return [call["prompt"][0]["content"] for call in calls]


def served(url: str, name: str, calls: list[Any]) -> float:
    started = time.perf_counter()
    replies = vllm_judge.ask(url, prompts_of(calls))
    seconds, tokens = time.perf_counter() - started, sum(reply.prompt_tokens for reply in replies)
    same = sum(reply.is_yes == (call["completion"] == "Yes") for reply, call in zip(replies, calls, strict=True))
    uncached = tokens - sum(reply.cached_tokens for reply in replies)
    print(
        f"{name}: {seconds:.1f} s; {uncached} of {tokens} tokens uncached; {same} of {len(calls)} verdicts as Rubrium's"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--task", type=Path, default=HERE / "group.json", help="a list of one task, with `responses`")
    parser.add_argument("--step", action="store_true", help="also time a whole step")
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if has_bf16 else "float32")
    options = parser.parse_args()
    task = json.loads(options.task.read_text())[0]
    judge = {"models.judge.weights": options.judge, "models.judge.dtype": options.dtype}

    _, listed_calls = rubrium(GROUP, "+fast", task, judge | {"nodes.grader.layout": "rubric_first"})
    (exact, calls), (fast, fast_calls) = (rubrium(GROUP, overlay, task, judge) for overlay in ("", "+fast"))
    same = sum(a["completion"] == b["completion"] for a, b in zip(calls, fast_calls, strict=True))
    print(f"Rubrium: {exact:.1f} s; under fast: {fast:.1f} s, with {same} of {len(calls)} verdicts the same")
    if options.step:
        policy = {"weights": SMALL_MODEL, "dtype": options.dtype, "sampling.max_tokens": SHAPE.tokens}
        step, _ = rubrium(STEP, "+fast", task, judge | {f"models.policy.{key}": policy[key] for key in policy})

    with vllm_judge.serve(options.judge, options.dtype) as url, tempfile.TemporaryDirectory() as scratch:
        theirs = served(url, "vLLM", calls)
        print(f"ratio: {theirs / exact:.2f} on the same prompts, and {theirs / fast:.2f} under fast")
        served(url, "vLLM on fast's prompts", fast_calls)
        served(url, "vLLM on rubric_first's prompts", listed_calls)
        if options.step:
            first = task["responses"][0]
            around = [prompt.split(first) for prompt in prompts_of(calls) if first in prompt]
            data = write_rows(Path(scratch, "prompts.jsonl"), [asking(task["prompt"])])
            more = ["--dtype", options.dtype, "--judge", url, "--judge-prompts", json.dumps(around)]
            trl = step_trl(data, SMALL_MODEL, SHAPE, 1, more).each()[0]
            print(f"a step: Rubrium under fast {step:.1f} s, TRL with vLLM {trl:.1f} s, ratio {trl / step:.2f}")


if __name__ == "__main__":
    main()
