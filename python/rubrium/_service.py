"""A `rubrium serve` of this process's own, which any thread may ask."""

import itertools
import json
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from ._command import Command, Error


def plain(value: Any) -> Any:
    """A dataset's rows may hold NumPy's numbers and arrays, or dates."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


ENCODER = json.JSONEncoder(default=plain, allow_nan=False)


def encode(request: Any) -> str:
    try:
        return ENCODER.encode(request)
    except ValueError:
        # An empty cell of a table is often NaN, which JSON lacks.
        return ENCODER.encode(json.loads(json.dumps(request, default=plain), parse_constant=lambda _: None))


class Service:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.owner = os.getpid()
        self._command = Command(["serve", "--pipe", *arguments])
        self.mirror: dict[str, Any] | None = None
        """A copy of the pools, which is kept up to date in the order of their changes."""
        self._numbers = itertools.count(1)
        self._writing = threading.Lock()
        self._ended: Error | None = None
        ready: Future[Any] = Future()
        self._waiting = {0: ready}
        threading.Thread(target=self._read, daemon=True).start()
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    def ask(self, request: Any) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        # The first line break ends a request that Ctrl-C has cut short.
        line = f"\n{number} {encode(request)}\n".encode()
        with self._writing:
            if self._ended:
                raise self._ended
            self._waiting[number] = future
            # If it has died, the reader says why.
            with suppress(BrokenPipeError):
                self._command.input.write(line)
                self._command.input.flush()
        return future

    def _read(self) -> None:
        with self._command.output as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                number, status, body = json.loads(line)
                if self.mirror is not None and body and "rewards" in body:
                    for store, pools in body.get("pools", {}).items():
                        self.mirror.setdefault(store, {}).update(pools)
                # Its caller may have cancelled it.
                with suppress(InvalidStateError):
                    if status == 200:
                        self._waiting.pop(number).set_result(body)
                    else:
                        error = Error(body["error"])
                        error.cause = body.get("cause")
                        self._waiting.pop(number).set_exception(error)
        failure = self._command.failure()
        with self._writing:
            self._ended = self._ended or failure or Error("rubrium has ended")
            with suppress(BrokenPipeError):
                self._command.input.close()
        for future in self._waiting.values():
            with suppress(InvalidStateError):
                future.set_exception(self._ended)

    def close(self) -> None:
        if self.owner == os.getpid():
            self._ended = self._ended or Error("this reward is closed")
            self._command.process.send_signal(signal.SIGTERM)
            self._command.process.wait()
