"""A scenario's reward, for responses that are written elsewhere."""

import asyncio
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _trl
from ._command import Place, Settings, options
from ._service import Service

Task = str | int | Mapping[str, Any]
Response = str | Sequence[Mapping[str, Any]]
Pools = dict[str, dict[str, list[dict[str, Any]]]]


@dataclass
class Grade:
    id: str
    """The task's."""
    rewards: list[float | None]
    """One for each response. `None` where the scenario leaves it without."""
    score: float | None
    """Their mean."""
    details: dict[str, Any] = field(repr=False)
    """The rest of what `rubrium grade` prints, such as `met`, `p` and `reasons`."""

    @classmethod
    def of(cls, reply: dict[str, Any]) -> "Grade":
        return cls(reply.pop("id"), reply.pop("rewards"), reply.pop("score"), reply)


class Reward:
    """Keeps a scenario's models loaded, and its pools. It is also a reward function for TRL.

    The arguments are those of `rubrium serve`. It starts at the first call or in `with`, and any thread may call.
    """

    def __init__(
        self,
        scenario: Place | None = None,
        *,
        data: Place | None = None,
        judge: Place | None = None,
        judge_model: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.__name__ = Path(scenario or "rubrium").stem
        self._arguments = options(settings, data=data, judge=judge, judge_model=judge_model)
        self._arguments += ["--", os.fspath(scenario)] if scenario else []
        self._service: Service | None = None
        self._starting = threading.Lock()

    def grade(self, task: Task, responses: Response | Sequence[Response], **more: Any) -> Grade:
        """`task` is a row, or the id of one in `data`. `responses` is a whole group, or one text of a group.

        `more` may have `tokens`, `step`, `progress` and `evolve`.
        """
        return Grade.of(self._score(task, responses, more).result())

    async def grade_async(self, task: Task, responses: Response | Sequence[Response], **more: Any) -> Grade:
        if self._service is None:
            await asyncio.to_thread(self._start)
        return Grade.of(await asyncio.wrap_future(self._score(task, responses, more)))

    @property
    def pools(self) -> Pools:
        """The discovered criteria, by store and then by task. Assign to it to go back to earlier ones."""
        pools: Pools = self._ask("pools").result()
        return pools

    @pools.setter
    def pools(self, pools: Pools) -> None:
        self._ask({"restore": pools}).result()

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Response], **columns: Any) -> list[float | None]:
        return _trl.rewards(self, prompts, completions, columns)

    def _start(self) -> Service:
        with self._starting:
            if self._service is None or self._service.owner != os.getpid():
                self._service = Service(self._arguments)
                weakref.finalize(self, self._service.close)
            return self._service

    def close(self) -> None:
        """Frees the models."""
        if self._service:
            self._service.close()

    def __enter__(self) -> "Reward":
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _score(self, task: Task, responses: Response | Sequence[Response], more: dict[str, Any]) -> Future[Any]:
        key = "response" if isinstance(responses, str) else "responses"
        return self._ask({"score": {"task": dict(task) if isinstance(task, Mapping) else task, key: responses, **more}})

    def _ask(self, request: Any) -> Future[Any]:
        return self._start().ask(request)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another process, starts its own service, with empty pools."""
        return vars(self) | {"_service": None, "_starting": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _starting=threading.Lock())
