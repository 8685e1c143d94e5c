"""Times the reference step in Rubrium and in TRL, one after the other, and prints the ratio.

Options that this script doesn't know go to trl_step.py.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

HERE = Path(__file__).parent
# Keeps freed memory mapped. Without it, page faults cost TRL much of its step.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def write_prompts(path: Path, model: str, count: int, tokens: int) -> None:
    """Writes prompts of random words, each `tokens` long under the chat template."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    words = sorted(token[1:] for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
    words = [word for word in words if word.isascii()]
    chooser = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt = [{"role": "user", "content": "Write a long story with these words:"}]
            while len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)) < tokens:
                prompt[0]["content"] += " " + chooser.choice(words)
            print(json.dumps({"prompt": prompt}), file=file)


def time_rubrium(data: Path, model: str, steps: int, out: Path) -> list[float]:
    binary = HERE.parent / "target/release/rubrium"
    settings = ["--set", f"run.steps={steps}", "--set", f"models.policy.weights={model}"]
    command = [str(binary), "run", str(HERE / "step.toml"), "--data", str(data), "--out", str(out), *settings]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line)["step_seconds"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def time_trl(data: Path, model: str, steps: int, extra: list[str]) -> list[float]:
    command = [sys.executable, str(HERE / "trl_step.py"), "--data", str(data), "--model", model, "--steps", str(steps)]
    done = subprocess.run(command + extra, check=True, stdout=subprocess.PIPE, env=os.environ | TUNED_ALLOCATOR)
    return [float(seconds) for seconds in json.loads(done.stdout.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="prompts in TRL's conversational form (default: made here)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=214)
    parser.add_argument("--warm-up", type=int, default=3)
    parser.add_argument("--timed", type=int, default=3)
    options, extra = parser.parse_known_args()
    steps = options.warm_up + options.timed

    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or Path(scratch, "prompts.jsonl")
        if not options.data:
            write_prompts(data, options.model, 2 * steps, options.prompt_tokens)
        runs = {
            "Rubrium": time_rubrium(data, options.model, steps, Path(scratch, "run")),
            "TRL": time_trl(data, options.model, steps, extra),
        }
    medians = {name: statistics.median(seconds[options.warm_up :]) for name, seconds in runs.items()}
    for name, seconds in runs.items():
        print(f"{name:8} {medians[name]:6.2f} s   every step: {' '.join(f'{step:.2f}' for step in seconds)}")
    print(f"ratio    {medians['TRL'] / medians['Rubrium']:6.2f}")


if __name__ == "__main__":
    main()
