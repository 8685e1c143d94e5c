"""Times sampling in Rubrium and in llama.cpp, from one shared prompt, and prints the ratios.

Rubrium's time includes choosing the tokens, which llama-batched-bench leaves out. Both include the prompt.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from measure import SMALL_MODEL, Shape, Words, step_rubrium, write_rows

PROMPT_TOKENS = 214


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="llama-batched-bench, compiled for this machine")
    parser.add_argument("gguf", nargs="+", help="the model at 16 bits; with several, the fastest counts")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    words = Words(options.model)
    for sequences in (16, 64):
        shape = Shape(prompts=1, answers=sequences)
        tokens = sequences * shape.tokens
        with tempfile.TemporaryDirectory() as scratch:
            data = write_rows(Path(scratch, "prompts.jsonl"), [words.prompt(PROMPT_TOKENS) for _ in range(2)])
            # Equal rewards leave the update nothing to do.
            settings = {
                "nodes.reward.formula": "0",
                "models.policy.recompute": True,
                "models.policy.dtype": options.dtype,
            }
            ours = tokens / step_rubrium(data, options.model, shape, 2, settings).each("rollout_seconds")[-1]
        sizes = ["-npp", PROMPT_TOKENS, "-ntg", shape.tokens, "-npl", sequences, "-c", PROMPT_TOKENS + tokens + 256]
        command = [options.bench, *map(str, sizes), "-pps", "-kvu", "--output-format", "jsonl", "-m"]
        printed = [
            subprocess.check_output([*command, gguf], text=True, stderr=subprocess.DEVNULL) for gguf in options.gguf
        ]
        rates = [
            tokens / json.loads(line)["t"] for lines in printed for line in lines.splitlines() if line.startswith("{")
        ]
        shown = " and ".join(f"{rate:.0f}" for rate in rates)
        print(f"{sequences} sequences: Rubrium {ours:.0f} tokens/s, llama.cpp {shown}, ratio {ours / max(rates):.2f}")


if __name__ == "__main__":
    main()
