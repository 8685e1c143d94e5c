"""Runs the losses of TRL's trainers on given samples."""

import tempfile
from collections import defaultdict
from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import pad_sequence


def pad(rows):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def trl_loss(model, log_probs, samples, clip, loss_type, level, length, beta, bias_correction, reference):
    from trl import GRPOTrainer  # slow, so only when asked for

    log_probs = pad(log_probs)
    trainer = SimpleNamespace(
        loss_type=loss_type,
        importance_sampling_level=level,
        max_completion_length=length,
        beta=beta,
        epsilon_low=1 - clip[0],
        epsilon_high=clip[1] - 1,
        args=SimpleNamespace(use_bias_correction_kl=bias_correction, delta=None, steps_per_generation=1),
        model=model,
        accelerator=SimpleNamespace(num_processes=1, reduce=lambda value, reduction: value, gather=lambda value: value),
        current_gradient_accumulation_steps=1,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (log_probs, torch.zeros_like(log_probs), None),
    )
    mask = pad([1] * len(sample["output"]) for sample in samples)
    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask),
        "advantages": torch.tensor([sample["advantage"] for sample in samples]),
        "old_per_token_logps": pad(sample["log_probs"] for sample in samples),
        "ref_per_token_logps": pad(reference),
        "num_items_in_batch": mask.sum(),
    }
    return GRPOTrainer._compute_loss(trainer, model, inputs)


def trl_dpo_loss(model, reference, tokenizer, samples, beta):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(scratch, beta=beta, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
        unused = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        trainer = DPOTrainer(model, reference, config, train_dataset=unused, processing_class=tokenizer)
        rows = [
            {"prompt_ids": chosen["prompt"], "chosen_ids": chosen["output"], "rejected_ids": rejected["output"]}
            for chosen, rejected in zip(samples[::2], samples[1::2], strict=True)
        ]
        return trainer.compute_loss(model, trainer.data_collator(rows))
