"""A reward function as it would be given to TRL's GRPOTrainer."""

from typing import Any


def on_topic(completions: list[str], topic: list[str], **kwargs: Any) -> list[float]:
    return [float(completion.lower().count(word) == 1) for completion, word in zip(completions, topic, strict=True)]
