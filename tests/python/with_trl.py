"""Trains with TRL on an evolving reward. Prints the pools that it began with, those it ended with, and its torch."""

import json
import os
import sys

import rubrium
import torch
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

model, judge, steps = sys.argv[1:]
first = []


class Watched(rubrium.Reward):
    def _score(self, *arguments):
        first.append(self.pools)
        return super()._score(*arguments)


ranks = int(os.environ.get("WORLD_SIZE", 1))
# With two ranks, each has a group and a half.
config = GRPOConfig(
    "out",
    use_cpu=True,
    bf16=False,
    max_steps=int(steps),
    save_steps=2,
    num_generations=8,
    per_device_train_batch_size=24 // ranks,
    max_completion_length=12,
    logging_steps=1,
    learning_rate=1e-3,
)
tasks = load_dataset("json", data_files="tasks.jsonl", split="train", cache_dir="datasets")
reward = Watched("scenario.toml", judge=judge)
trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=tasks)
trainer.train(resume_from_checkpoint=os.path.exists("out/checkpoint-2") or None)
if trainer.is_world_process_zero():
    gradients = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    result = {"began": first[0], "ended": reward.pools, "gradients": gradients, "torch": torch.__version__}
    print("\n" + json.dumps(result))
