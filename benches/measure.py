"""What the speed benchmarks share: their prompts, and a timed run of each trainer."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

HERE = Path(__file__).parent
BINARY = Path(os.environ.get("RUBRIUM", HERE.parent / "target/release/rubrium"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# As Rubrium tunes its own: freed memory stays mapped, in huge pages. Page faults would cost a peer much of its time.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass
class Shape:
    prompts: int = 2
    answers: int = 8
    tokens: int = 128
    ragged: bool = False
    lora_rank: int = 0


@dataclass
class Run:
    """Each step's metrics, and the process's peak resident memory."""

    steps: list[dict[str, float]]
    gigabytes: float

    def each(self, metric: str = "step_seconds") -> list[float]:
        return [step[metric] for step in self.steps]


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def asking(question: str) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": question}]}


class Words:
    """Random words that are each one token."""

    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        words = sorted(token[1:] for token in self.tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
        self.words = [word for word in words if word.isascii()]
        self.chooser = random.Random(0)

    def text(self, tokens: int) -> str:
        return " ".join(self.chooser.choices(self.words, k=tokens))

    def prompt(self, tokens: int) -> dict[str, Any]:
        """A row whose prompt is `tokens` long under the chat template."""
        turns = asking("Write a long story with these words:")["prompt"]
        if self.length(turns) > tokens:
            # The template's own system message is too long.
            turns = [{"role": "system", "content": "Write"}, {"role": "user", "content": "On"}]
        turns[-1]["content"] += " " + self.text(tokens - self.length(turns))
        return {"prompt": turns}

    def length(self, turns: list[dict[str, str]]) -> int:
        return len(self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))


def finish(
    command: Sequence[str | Path], environment: Mapping[str, str], excuse: str | None = None
) -> tuple[str, float]:
    """The last line that a command prints, and its peak memory. It may fail only with the words `excuse`."""
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **environment})
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        printed = output.read()
    if status and not (excuse and excuse in printed):
        raise RuntimeError(f"{command[0]} failed:\n{printed[-2000:]}")
    return printed.splitlines()[-1], usage.ru_maxrss * 1024 / 1e9


def run_rubrium(scenario: Path, data: Path, settings: Mapping[str, Any], out: Path | None = None) -> Run:
    options = [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch, "run")
        # A reward of 0 is how sampling is timed alone.
        excuse = "never made a real update" if settings.get("nodes.reward.formula") == "0" else None
        _, gigabytes = finish([BINARY, "run", scenario, "--data", data, "--out", folder, *options], {}, excuse)
        return Run(read_rows(folder / "metrics.jsonl"), gigabytes)


def step_rubrium(
    data: Path, model: str, shape: Shape, steps: int, more: Mapping[str, Any], out: Path | None = None
) -> Run:
    settings = {
        "run.steps": steps,
        "run.batch": shape.prompts,
        "nodes.reasoner.n": shape.answers,
        "models.policy.weights": model,
        "models.policy.sampling.max_tokens": shape.tokens,
        "models.policy.sampling.ignore_eos": not shape.ragged,
    }
    adapters = {"models.policy.lora.rank": shape.lora_rank} if shape.lora_rank else {}
    return run_rubrium(HERE / "step.toml", data, {**settings, **adapters, **more}, out)


def step_trl(data: Path, model: str, shape: Shape, steps: int, more: Sequence[str]) -> Run:
    options = ["--data", str(data), "--model", model, "--steps", str(steps), "--shape", json.dumps(vars(shape))]
    line, gigabytes = finish([sys.executable, HERE / "trl_step.py", *options, *more], TUNED_ALLOCATOR)
    return Run(json.loads(line), gigabytes)
