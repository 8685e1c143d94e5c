"""Turns what Rubrium sends into a function's arguments."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rubrium import Criterion, Episode, Rubric, Sample, Task


def build(cls: Any, fields: dict[str, Any], **more: Any) -> Any:
    known = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in fields.items() if name in known} | more)


def criteria(rows: list[dict[str, Any]]) -> list[Criterion]:
    return [build(Criterion, row) for row in rows]


def task(fields: dict[str, Any]) -> Any:
    return build(Task, fields, rubric=criteria(fields["rubric"]))


def decode(kind: str, value: Any) -> Any:
    if kind == "samples":
        return [build(Sample, sample) for sample in value]
    if kind == "rubrics":
        return [build(Rubric, rubric, criteria=criteria(rubric["criteria"])) for rubric in value]
    return value


class Function:
    """A role's function, whose arguments all come by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = inspect.signature(function)
        self.is_async = any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))

    def with_episode(self, episode: Episode | None) -> dict[str, Any]:
        return {"episode": episode} if "episode" in self.signature.parameters else {}

    def verify(self, names: list[str]) -> None:
        self.signature.bind(**dict.fromkeys(names) | self.with_episode(None))

    def call(self, episode: Episode, arguments: Any) -> Any:
        named = {name: decode(*value) for name, value in arguments.items()}
        return self.function(**named | self.with_episode(episode))

    def finish(self, value: Any) -> Any:
        return value


class Check(Function):
    """Takes an answer, then the arguments in the criterion's call. A keyword-only `turns` gets a conversation's."""

    def verify(self, names: list[str]) -> None:
        self.signature.bind_partial("an answer", **self.with_episode(None))

    def call(self, episode: Episode, arguments: Any) -> Any:
        turns, *given = arguments
        wanted = {"turns": turns} if self.takes_turns() else {}
        return self.function(*given, **wanted | self.with_episode(episode))

    def takes_turns(self) -> bool:
        turns = self.signature.parameters.get("turns")
        return turns is not None and turns.kind == turns.KEYWORD_ONLY


class TrlReward(Function):
    def verify(self, names: list[str]) -> None:
        self.signature.bind_partial(**dict.fromkeys(["prompts", "completions", "completion_ids", *names]))

    def call(self, episode: Episode, arguments: Any) -> Any:
        answers, row = decode(*arguments["answers"]), episode.task.fields
        is_plain = isinstance(row.get("prompt"), str)
        prompt = row["prompt"] if is_plain else episode.task.messages
        done = episode.step if episode.held_out else episode.step - 1
        given = {column: [row.get(column)] * len(answers) for column in arguments["columns"]} | {
            "prompts": [prompt] * len(answers),
            "completions": [as_written(one) if is_plain and not one.turns else as_messages(one) for one in answers],
            "completion_ids": [answer.ids for answer in answers],
            "trainer_state": SimpleNamespace(
                global_step=done, max_steps=round(done / episode.progress) if done else sys.maxsize
            ),
            "log_metric": lambda name, value: episode.measure(name, value) if math.isfinite(value) else None,
            "log_extra": lambda column, values: None,
        }
        return self.function(**given | arguments["options"])

    def finish(self, value: Any) -> Any:
        return [None if reward is None or math.isnan(reward) else float(reward) for reward in value]


def as_written(sample: Sample) -> str:
    """TRL's functions see the thinking too."""
    if not sample.thinking:
        return sample.text
    is_closed = sample.text or not sample.truncated
    return f"<think>\n{sample.thinking}" + (f"\n</think>\n\n{sample.text}" if is_closed else "")


def as_messages(sample: Sample) -> list[dict[str, Any]]:
    """All that followed the prompt. Other speakers are the user."""
    messages: list[dict[str, Any]] = []
    for turn in (turn for turn in sample.turns if turn["speaker"] != "environment"):
        calls = [call for call in turn["calls"] if call["name"]]
        made = [{"type": "function", "function": {key: call[key] for key in ("name", "arguments")}} for call in calls]
        role = "assistant" if turn["speaker"] == "assistant" else "user"
        messages.append({"role": role, "content": turn["text"]} | ({"tool_calls": made} if made else {}))
        messages += [{"role": "tool", "name": call["name"], "content": call["result"]} for call in calls]
    return messages or [{"role": "assistant", "content": as_written(sample)}]


STYLES = {"role": Function, "check": Check, "trl": TrlReward}
