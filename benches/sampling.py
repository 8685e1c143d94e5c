"""Times sampling in Rubrium and in llama.cpp, from one shared prompt, and prints the ratios.

Rubrium's time includes choosing the tokens, which llama-batched-bench leaves out. Both include the prompt.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import SMALL_MODEL, Shape, Words, step_rubrium, write_rows

PROMPT_TOKENS = 214


def rate_of_rubrium(model: str, dtype: str, shape: Shape, words: Words) -> float:
    # Equal rewards leave the update nothing to do.
    settings = {"nodes.reward.formula": "0", "models.policy.recompute": True, "models.policy.dtype": dtype}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(Path(scratch, "prompts.jsonl"), [words.prompt(PROMPT_TOKENS) for _ in range(2)])
        return shape.answers * shape.tokens / step_rubrium(data, model, shape, 2, settings).each("rollout_seconds")[-1]


def rate_of_llama(bench: str, gguf: str, shape: Shape) -> float:
    tokens = shape.answers * shape.tokens
    sizes = ["-npp", PROMPT_TOKENS, "-ntg", shape.tokens, "-npl", shape.answers, "-c", PROMPT_TOKENS + tokens + 256]
    command = [bench, *map(str, sizes), "-pps", "-kvu", "--output-format", "jsonl", "-m", gguf]
    printed = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return tokens / float(json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["t"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="llama-batched-bench, compiled for this machine")
    parser.add_argument("gguf", nargs="+", help="the model at 16 bits; with several, the fastest counts")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument(
        "--rounds", type=int, default=3, help="they take turns this often, and each one's median counts"
    )
    options = parser.parse_args()
    words = Words(options.model)
    for sequences in (16, 64):
        shape = Shape(prompts=1, answers=sequences)
        rounds = [
            [rate_of_rubrium(options.model, options.dtype, shape, words)]
            + [rate_of_llama(options.bench, gguf, shape) for gguf in options.gguf]
            for _ in range(options.rounds)
        ]
        ours, *rates = map(statistics.median, zip(*rounds, strict=True))
        shown = " and ".join(f"{rate:.0f}" for rate in rates)
        print(f"{sequences} sequences: Rubrium {ours:.0f} tokens/s, llama.cpp {shown}, ratio {ours / max(rates):.2f}")


if __name__ == "__main__":
    main()
