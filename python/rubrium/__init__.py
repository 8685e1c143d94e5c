"""Rubrium from Python: rewards and runs, and what a role or a check written in Python is given and may return."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from ._command import Error as Error
    from ._reward import Grade as Grade
    from ._reward import Reward as Reward
    from ._runs import Run as Run
    from ._runs import Step as Step
    from ._runs import run as run
    from ._runs import sweep as sweep

__all__ = ["Criterion", "Episode", "Message", "Model", "Rubric", "Sample", "Skip", "Task"]


class Skip(Exception):
    """Drops the episode, and lets the run go on. A model raises it too, as for a prompt that is too long."""


class Message(TypedDict):
    role: str
    content: str


@dataclass
class Criterion:
    text: str
    weight: float = 1.0
    """Negative for a fault, which is met when the fault occurs."""
    tags: list[str] = field(default_factory=list)
    check: str | None = None


@dataclass
class Rubric:
    criteria: list[Criterion]
    met: list[list[float]] | None = None
    """Where the input is verdicts: `met[criterion][answer]`, from 0 to 1."""
    p: list[list[float | None]] | None = None
    """Laid out alike, if any verdict has one: its probability of Yes or, on a scale, its expected level."""
    soft: list[list[float]] | None = None
    """What scores are made of in place of `met`, if the grader is soft."""


@dataclass
class Sample:
    text: str
    """Without its thinking. Of a conversation, the speaker's last reply."""
    tokens: int | None
    """None where nothing counted them, as for a stored answer."""
    truncated: bool
    thinking: str = ""
    ids: list[int] | None = None
    """Present where a local model wrote it."""
    number: int | None = field(default=None, compare=False)
    """Present where this call drew it. It is how a sample that is returned is known again."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    """Of a conversation: each has `speaker`, `text`, and `calls`, which have `name`, `arguments` and `result`."""


@dataclass
class Task:
    id: str
    fields: dict[str, Any]
    """The row as the file had it."""
    messages: list[Message]
    question: str
    """The conversation as one text."""
    rubric: list[Criterion]
    completion: str | None
    ground_truth: str | None


@dataclass
class Model:
    """One of the scenario's models. A prompt is a user's turn, or a whole conversation."""

    name: str | None
    _ask: Callable[[dict[str, Any]], Future[Any]] = field(repr=False)

    def sample(self, prompt: str | Sequence[Message], n: int = 1, **sampling: float) -> list[Sample]:
        """`sampling` has the keys of a scenario's `sampling` table."""
        return self._sample(prompt, n, sampling).result()

    async def sample_async(self, prompt: str | Sequence[Message], n: int = 1, **sampling: float) -> list[Sample]:
        return await asyncio.wrap_future(self._sample(prompt, n, sampling))

    def decide(self, prompt: str | Sequence[Message], levels: int | Sequence[str] | None = None) -> float:
        """0 for No and 1 for Yes. With `levels`, from 0 for the lowest to 1 for the highest."""
        return self._decide(prompt, levels).result()[0]

    async def decide_async(self, prompt: str | Sequence[Message], levels: int | Sequence[str] | None = None) -> float:
        return (await asyncio.wrap_future(self._decide(prompt, levels)))[0]

    def p(self, prompt: str | Sequence[Message], levels: int | Sequence[str] | None = None) -> float | None:
        """The probability of Yes or, with `levels`, the expected level. `None` if the model gives none."""
        return self._decide(prompt, levels).result()[1]

    async def p_async(self, prompt: str | Sequence[Message], levels: int | Sequence[str] | None = None) -> float | None:
        return (await asyncio.wrap_future(self._decide(prompt, levels)))[1]

    def _sample(self, prompt: str | Sequence[Message], n: int, sampling: dict[str, float]) -> Future[list[Sample]]:
        return self._send(prompt, {"sample": {"n": n, "sampling": sampling}})

    def _decide(
        self, prompt: str | Sequence[Message], levels: int | Sequence[str] | None
    ) -> Future[tuple[float, float | None]]:
        return self._send(prompt, {"decide": {"levels": levels}})

    def _send(self, prompt: str | Sequence[Message], wanted: dict[str, Any]) -> Future[Any]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._ask({"model": self.name, "messages": messages, "wanted": wanted})


@dataclass
class Episode:
    """One visit to one task. A function is given it if it has a parameter called `episode`."""

    task: Task
    step: int
    progress: float
    """The share of the run that was done when this step began."""
    held_out: bool
    seed: int
    """The same in every run with one `run.seed`."""
    _ask: Callable[[dict[str, Any]], Future[Any]] = field(repr=False)
    _figures: list[tuple[str, float, float]] = field(repr=False)

    def model(self, name: str | None = None) -> Model:
        """A model that the node names: by default, its first."""
        return Model(name, self._ask)

    def measure(self, name: str, part: float, whole: float = 1) -> None:
        """Adds to a metric that is all its parts over all its wholes: a mean, unless `whole` is given."""
        self._figures.append((str(name), float(part), float(whole)))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A role's process is sent this file alone, so the rest is imported only when it is asked for."""
        homes = {"_command": ["Error"], "_reward": ["Grade", "Reward"], "_runs": ["Run", "Step", "run", "sweep"]}
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"rubrium.{module}"), name)
        raise AttributeError(f"module 'rubrium' has no attribute '{name}'")
