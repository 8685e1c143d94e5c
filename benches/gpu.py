"""Checks Rubrium on a GPU against transformers, and measures it there. It is offline: the weights are random.

It needs the built binary (RUBRIUM names one elsewhere), torch and transformers, and for the ratios TRL and peft.
With --small it takes the same path on tiny models, which a CPU can run; those figures mean nothing.
"""

import argparse
import importlib.util
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from measure import BINARY, Shape, asking, finish, read_rows, run_rubrium, step_rubrium, step_trl, write_rows
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, logging

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
KEYS += ["num_key_value_heads", "head_dim", "tie_word_embeddings"]
SIZES = {
    "Qwen3-0.6B": (151_936, 1024, 3072, 28, 16, 8, 128, True),
    "Qwen3-8B": (151_936, 4096, 12_288, 36, 32, 8, 128, False),
    "tiny": (512, 64, 128, 2, 4, 2, 32, False),
}
END, REPLY = "<end>", "<reply>"
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'assistant' %}<reply> {{ turn.content }} <end>"
    "{% else %}{{ turn.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}<reply> {% endif %}"
)
SUPERVISED = """
run = { batch = 2, steps = 1 }
models.policy.type = "torch"
nodes.learner = { type = "supervised", model = "policy", learning_rate = 1e-6, max_grad_norm = 0, betas = [0.5, 0.9] }
"""


def train_loss(model: Any, sequences: list[tuple[list[int], list[int]]]) -> tuple[float, torch.Tensor]:
    """The mean loss over the outputs' tokens, and its gradient in the order of the weights' names."""
    total, tokens = 0.0, sum(len(output) for _, output in sequences)
    for prompt, output in sequences:
        labels = torch.tensor(output, device=DEVICE)
        loss = torch.nn.functional.cross_entropy(logits_of(model, prompt, output), labels, reduction="sum") / tokens
        loss.backward()
        total += loss.item()
    return total, torch.cat([weight.grad.float().flatten() for _, weight in sorted(model.named_parameters())])


def logits_of(model: Any, prompt: list[int], output: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([prompt + output[:-1]], device=DEVICE), logits_to_keep=len(output)).logits
    return logits[0].float()


class Bench:
    def __init__(self, scratch: Path, small: bool) -> None:
        self.scratch, self.small, self.chooser = scratch, small, random.Random(0)
        self.vocabulary = int(SIZES["tiny" if small else "Qwen3-0.6B"][0])
        self.supervised = scratch / "supervised.toml"
        self.supervised.write_text(SUPERVISED)
        # A GPU's own choices, wherever it runs.
        self.settings = {"models.policy.kernels": "libtorch", "models.policy.dtype": "bfloat16"}
        names = [END, REPLY, *(f"w{number}" for number in range(2, self.vocabulary))]
        words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, unk_token=END))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token=END, pad_token=END, chat_template=TEMPLATE
        )

    def scaled(self, tokens: int) -> int:
        return max(tokens // 32, 4) if self.small else tokens

    def model(self, name: str) -> str:
        folder = self.scratch / name
        if not folder.exists():
            torch.manual_seed(0)
            sizes: dict[str, Any] = dict(zip(KEYS, SIZES["tiny" if self.small else name], strict=True))
            config = Qwen3Config(**sizes, max_position_embeddings=40_960, eos_token_id=0)
            with torch.device(DEVICE):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            torch.cuda.empty_cache()
        return str(folder)

    def text(self, tokens: int) -> str:
        return " ".join(f"w{self.chooser.randrange(2, self.vocabulary)}" for _ in range(self.scaled(tokens) - 1))

    def data(self, rows: list[dict[str, Any]]) -> Path:
        return write_rows(self.scratch / "rows.jsonl", rows)

    def reference(self, dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model("Qwen3-0.6B"), dtype=dtype).to(DEVICE)

    def check_gradients(self) -> str:
        """Two examples share a long prompt. Rubrium's first moment after one step is half its gradient."""
        question = self.text(1500)
        rows: list[Any] = [
            asking(f"{question} {self.text(9)}") | {"completion": self.text(tokens)} for tokens in (200, 700)
        ]
        with tempfile.TemporaryDirectory() as scratch:
            settings = self.settings | {"models.policy.weights": self.model("Qwen3-0.6B")}
            loss = run_rubrium(self.supervised, self.data(rows), settings, Path(scratch, "run")).each("learner/loss")[0]
            moments = load_file(next(Path(scratch).rglob("exp_avg.safetensors")))
            ours = 2 * torch.cat([moment.flatten() for _, moment in sorted(moments.items())]).to(DEVICE)
        encode = self.tokenizer.encode
        sequences = [
            (encode(f"{row['prompt'][0]['content']} {REPLY}"), encode(f"{row['completion']} {END}")) for row in rows
        ]
        exact_loss, exact = train_loss(self.reference(torch.float32), sequences)
        _, theirs = train_loss(self.reference(torch.bfloat16), sequences)
        errors = [((gradient - exact).norm() / exact.norm()).item() for gradient in (ours, theirs)]
        report = f"the gradient is off by {errors[0]:.4f} (transformers in bf16: {errors[1]:.4f}), and the loss by "
        report += f"{abs(loss - exact_loss):.4f}"
        if not (errors[0] < 2 * errors[1] and abs(loss - exact_loss) < 0.01):
            raise RuntimeError(report)
        return report

    def check_logits(self) -> str:
        """Greedy tokens must be nearly the likeliest by transformers' logits, and decoding must agree with training."""
        shape = Shape(prompts=3, answers=2, tokens=self.scaled(600))
        data = self.data([asking(self.text(tokens)) for tokens in (20, 300, 1400)])
        settings = self.settings | {"models.policy.sampling.temperature": 0}
        with tempfile.TemporaryDirectory() as scratch:
            run = step_rubrium(data, self.model("Qwen3-0.6B"), shape, 1, settings, Path(scratch, "run"))
            episodes = read_rows(Path(scratch, "run/episodes.jsonl"))
        exact, rounded, shortfalls, roundings = self.reference(torch.float32), self.reference(torch.bfloat16), [], []
        for episode in episodes:
            prompt = self.tokenizer.encode(f"{episode['question']} {REPLY}")
            output = self.tokenizer.encode(episode["answers"][0]["text"])
            with torch.no_grad():
                logits = logits_of(exact, prompt, output)
                roundings.append((logits_of(rounded, prompt, output) - logits).abs().max().item())
            shortfalls.append((logits.amax(1) - logits[range(len(output)), output]).max().item())
        gap = run.each("learner/sampler_gap_max")[0]
        report = (
            f"greedy tokens fall at most {max(shortfalls):.4f} short of the best logit, and training is {gap:.4f} from "
        )
        report += f"decoding (transformers' bf16 logits are off by {max(roundings):.4f})"
        if not (max(shortfalls) <= 2 * max(roundings) and gap <= 2 * max(roundings)):
            raise RuntimeError(report)
        return report

    def check_two_models(self) -> str:
        """New adapters add nothing, so at first the policy is the frozen model whose weights it shares."""
        shape, model = Shape(prompts=2, answers=4, tokens=self.scaled(128), lora_rank=16), self.model("Qwen3-0.6B")
        data = self.data([asking(self.text(300)) for _ in range(2 * shape.prompts)])
        frozen = {key.replace("policy", "initial"): value for key, value in self.settings.items()}
        frozen |= {"models.initial.type": "torch", "models.initial.weights": model}
        term = {
            "nodes.learner.kl.model": "initial",
            "nodes.learner.kl.weight": 0.04,
            "nodes.learner.learning_rate": 0.01,
        }
        before, after = step_rubrium(data, model, shape, 2, self.settings | frozen | term).each("learner/kl")
        report = f"the KL is {before:.1e} before the first update, and {after:.1e} after it"
        if not before < min(1e-3, after):
            raise RuntimeError(report)
        return report

    def step(self, name: str, lora_rank: int) -> str:
        shape, steps = Shape(prompts=8, answers=8, tokens=self.scaled(256), lora_rank=lora_rank), 2
        data = self.data([asking(self.text(512)) for _ in range(shape.prompts * steps)])
        ours = step_rubrium(data, self.model(name), shape, steps, self.settings).each()[-1]
        if not all(map(importlib.util.find_spec, ["trl", "peft"] if lora_rank else ["trl"])):
            return f"{ours:.2f} s; TRL or peft is not installed, so there is no ratio"
        theirs = step_trl(data, self.model(name), shape, steps, ["--micro-batch", "4" if lora_rank else "16"]).each()[
            -1
        ]
        return f"{ours:.2f} s against TRL's {theirs:.2f} s, a ratio of {theirs / ours:.2f} (target 5)"

    def decoding(self) -> str:
        """The bound is the time to read every weight but the embedding, and the cached keys and values, once."""
        shape, model = Shape(prompts=8, answers=8, tokens=self.scaled(512), lora_rank=16), self.model("Qwen3-8B")
        data = self.data([asking(self.text(32)) for _ in range(2 * shape.prompts)])
        seconds = step_rubrium(data, model, shape, 2, self.settings).each("rollout_seconds")[-1] / shape.tokens
        config = Qwen3Config.from_pretrained(model).to_dict()
        weights = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
        cached = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        read = weights - 2 * config["vocab_size"] * config["hidden_size"] + cached * 64 * shape.tokens / 2
        rate = self.bandwidth()
        share = f"{read / rate / seconds:.0%} of the bound at {rate / 1e9:.0f} GB/s (target 60%)"
        return f"{64 / seconds:.0f} tokens/s with adapters, {share}"

    def bandwidth(self) -> float:
        values = torch.ones(1 << (24 if self.small else 30), device=DEVICE)
        values.sum().item()
        started = time.perf_counter()
        torch.stack([values.sum() for _ in range(20)]).sum().item()
        return 20 * int(values.nbytes) / (time.perf_counter() - started)

    def long_training(self) -> str:
        rows = [asking(self.text(64)) | {"completion": self.text(16_384 - 64)} for _ in range(8)]
        settings = self.settings | {"models.policy.weights": self.model("Qwen3-0.6B"), "run.batch": 4, "run.steps": 2}
        last = run_rubrium(self.supervised, self.data(rows), settings).steps[-1]
        return f"{last['learner/computed_tokens'] / last['step_seconds']:.0f} tokens/s (target 24,000)"

    def longest(self) -> str:
        shape, data = (
            Shape(prompts=1, answers=8, tokens=self.scaled(8192), lora_rank=16),
            self.data([asking(self.text(12_288))]),
        )
        settings = self.settings | {"models.policy.memory_gb": 80, "models.policy.sampling.max_prompt_tokens": 12_288}
        model, used = self.model("Qwen3-8B"), [0]
        with ThreadPoolExecutor() as threads:
            run = threads.submit(step_rubrium, data, model, shape, 1, settings)
            while DEVICE == "cuda" and not wait([run], 0.1).done:
                free, total = torch.cuda.mem_get_info()
                used.append(total - free)
        peak = max(used) / 1e9 or run.result().gigabytes
        return f"a step takes {run.result().each()[0]:.0f} s and {peak:.1f} GB (target 80)"


def main() -> None:
    logging.disable_progress_bar()
    parts: dict[str, Callable[[Bench], str]] = {
        "doctor": lambda _: finish([BINARY, "doctor"], {})[0],
        "two-models": Bench.check_two_models,
        "gradients": Bench.check_gradients,
        "logits": Bench.check_logits,
        "step-0.6B": lambda bench: bench.step("Qwen3-0.6B", 0),
        "training-16K": Bench.long_training,
        "step-8B-LoRA": lambda bench: bench.step("Qwen3-8B", 16),
        "decoding-8B": Bench.decoding,
        "longest-8B-LoRA": Bench.longest,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.small:
        parser.error("there is no GPU; --small runs on a CPU")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.small)
        for name in options.only:
            try:
                print(f"{name}: {parts[name](bench)}", flush=True)
            except RuntimeError as error:
                print(f"{name} FAILED: {error}", flush=True)
                failed = True
            torch.cuda.empty_cache()
    sys.exit(failed)


if __name__ == "__main__":
    main()
