"""Runs TRL's GRPO on the work of step.toml and prints each step's seconds as a JSON list."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS, ANSWERS, TOKENS = 2, 8, 128


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.started = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def position_in_group(completions: list[Any], **kwargs: Any) -> list[float]:
    """Varies within every group and equals no group's mean, so every answer has a gradient."""
    return [float(index % ANSWERS) for index in range(len(completions))]


def main() -> None:
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if has_bf16 else "float32")
    parser.add_argument("--micro-batch", type=int, default=PROMPTS * ANSWERS)
    parser.add_argument("--cache", choices=["dynamic", "static"], default="dynamic")
    options = parser.parse_args()

    rows = [{"prompt": json.loads(line)["prompt"]} for line in options.data.read_text().splitlines() if line.strip()]
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.micro_batch,
            gradient_accumulation_steps=PROMPTS * ANSWERS // options.micro_batch,
            num_generations=ANSWERS,
            max_completion_length=TOKENS,
            generation_kwargs={"min_new_tokens": TOKENS},
            cache_implementation=options.cache,
            temperature=1.0,
            learning_rate=1e-6,
            lr_scheduler_type="constant",
            beta=0.0,
            epsilon=0.2,
            epsilon_high=0.28,
            loss_type="dapo",
            optim="adamw_torch_fused",
            bf16=False,  # the weights' own type is faster than autocast
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
        GRPOTrainer(
            model=model,
            reward_funcs=position_in_group,
            args=config,
            train_dataset=Dataset.from_list(rows),
            callbacks=[timer],
        ).train()
    print(json.dumps(timer.seconds))


if __name__ == "__main__":
    main()
