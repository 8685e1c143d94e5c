"""Runs TRL's GRPO on the work of step.toml and prints each step's seconds and tokens as a JSON list."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import vllm_judge
from datasets import Dataset
from lookup_tool import lookup
from measure import Shape, read_rows
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):
    def __init__(self, shape: Shape) -> None:
        self.steps: list[dict[str, float]] = []
        self.shape, self.started, self.tokens, self.calls = shape, 0.0, 0, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        counts = {"reasoner/output_tokens": self.tokens, "reasoner/tool_calls": self.calls}
        self.steps.append({"step_seconds": time.perf_counter() - self.started, **counts})

    def reward(self, completion_ids: list[list[int]], completions: list[Any], **kwargs: Any) -> list[float]:
        """An answer's place in its group. It equals no group's mean, so every answer has a gradient."""
        self.tokens = sum(map(len, completion_ids))
        self.calls = sum(turn["role"] == "tool" for turns in completions for turn in turns) / len(completions)
        return [float(index % self.shape.answers) for index in range(len(completion_ids))]


def adapters(rank: int) -> Any:
    # peft is needed only here.
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or has_gpu
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if has_bf16 else "float32")
    parser.add_argument("--shape", type=lambda text: Shape(**json.loads(text)), default=Shape())
    parser.add_argument("--micro-batch", type=int, help="default: the whole step")
    # On a GPU, a static cache has the model compiled, which takes longer than gpu.py has.
    parser.add_argument("--cache", choices=["dynamic", "static"], default="dynamic" if has_gpu else "static")
    parser.add_argument("--tool-calls", type=int, help="offer lookup_tool.py, for at most this many calls")
    parser.add_argument("--judge", metavar="URL", help="also reward what this server says of each answer")
    parser.add_argument(
        "--judge-prompts", type=json.loads, help="for each criterion, the text before an answer and after"
    )
    options = parser.parse_args()

    def judged(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
        prompts = [
            before + turns[-1]["content"] + after for turns in completions for before, after in options.judge_prompts
        ]
        said, count = vllm_judge.ask(options.judge, prompts), len(options.judge_prompts)
        return [sum(one.is_yes for one in said[first : first + count]) / count for first in range(0, len(said), count)]

    shape, rows = options.shape, [{"prompt": row["prompt"]} for row in read_rows(options.data)]
    timer, micro_batch = StepTimer(shape), options.micro_batch or shape.prompts * shape.answers
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=options.steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=shape.prompts * shape.answers // micro_batch,
            num_generations=shape.answers,
            max_completion_length=shape.tokens,
            generation_kwargs={} if shape.ragged else {"min_new_tokens": shape.tokens},
            cache_implementation=options.cache,
            max_tool_calling_iterations=options.tool_calls,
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
            use_cpu=not has_gpu,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
        GRPOTrainer(
            model=model,
            reward_funcs=[timer.reward, judged] if options.judge else timer.reward,
            peft_config=adapters(shape.lora_rank) if shape.lora_rank else None,
            tools=[lookup] if options.tool_calls else None,
            args=config,
            train_dataset=Dataset.from_list(rows),
            callbacks=[timer],
        ).train()
    print(json.dumps(timer.steps))


if __name__ == "__main__":
    main()
