"""Serves Rubrium's calls to the functions of one file: JSON lines, both ways, on the socket that was standard input."""

import asyncio
import dataclasses
import difflib
import faulthandler
import importlib.machinery
import importlib.util
import inspect
import itertools
import json
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rubrium import Episode, Skip
from rubrium._calls import STYLES, Function, build, decode, task
from rubrium._keeper import fork_worker
from rubrium._tools import Tools


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} can't be sent to Rubrium")


def describe(error: BaseException) -> str:
    """The traceback, from the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith("<"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def find(path: str, names: list[str]) -> dict[str, Any]:
    sys.path.insert(0, str(Path(path).parent))
    # Under its own name, so that pickle finds it, unless a module that is already loaded has that name.
    name = Path(path).stem + "_" * (Path(path).stem in sys.modules)
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)

    known = {name: value for name, value in vars(module).items() if callable(value)}
    for name in names:
        if name not in known:
            hint = "".join(f"; did you mean `{near}`?" for near in difflib.get_close_matches(name, known, 1))
            raise NameError(f"no function is named `{name}`{hint}")
    return {name: known[name] for name in names}


def load(path: str, style: str, functions: list[str], arguments: list[str]) -> dict[str, Function]:
    loaded = {}
    for name, function in find(path, functions).items():
        loaded[name] = STYLES[style](function)
        try:
            loaded[name].verify(arguments)
        except TypeError as error:
            raise TypeError(f"`{name}` doesn't fit this node: {error}") from None
    return loaded


class Worker:
    def __init__(self, line: socket.socket) -> None:
        self.line = line
        self.sending = threading.Lock()
        self.functions: dict[str, Function] = {}
        self.waiting: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.loop = asyncio.new_event_loop()
        self.asked: dict[int, Future[Any]] = {}
        self.numbers = itertools.count()

    def send(self, call: int, **event: Any) -> None:
        text = json.dumps([call, event], default=plain, allow_nan=False, ensure_ascii=False)
        with self.sending, suppress(OSError):  # Rubrium has hung up, and `listen` will hear so
            self.line.sendall(text.encode(errors="replace") + b"\n")

    def serve(self, setup: dict[str, Any]) -> None:
        with self.reporting(0):
            self.functions = load(**setup)
            self.send(0, returned={"value": [name for name, found in self.functions.items() if found.is_async]})
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        threading.Thread(target=self.listen, daemon=True).start()
        # On the main thread, as under TRL: only there can a function use signals.
        for message in iter(self.waiting.get, None):
            with self.reporting(message["call"]):
                function, episode = self.begin(message)
                value = function.call(episode, message["arguments"])
                if inspect.iscoroutine(value):  # a decorator hid that it is async
                    value = asyncio.run_coroutine_threadsafe(value, self.loop).result()
                self.end(message, function.finish(value), episode)

    def serve_tools(self, path: str, functions: list[str], environment: str | None, max_characters: int) -> None:
        def answer(call: int, work: Callable[[], Any]) -> None:
            with self.reporting(call):
                self.send(call, returned={"value": work()})

        with self.reporting(0):
            found = find(path, [environment] if environment else functions)
            tools = Tools(found, found[environment] if environment else None, max_characters, self.loop)
            self.send(0, returned={"value": tools.schemas})
            threading.Thread(target=self.loop.run_forever, daemon=True).start()
            tools.serve(self.messages(), answer)

    def messages(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError, ValueError):  # Rubrium hung up, perhaps within a line
            yield from map(json.loads, self.line.makefile("rb"))

    async def run_async(self, message: dict[str, Any]) -> None:
        with self.reporting(message["call"]):
            function, episode = self.begin(message)
            self.end(message, function.finish(await function.call(episode, message["arguments"])), episode)

    def listen(self) -> None:
        running = set()  # the loop keeps no hold on a task that waits
        try:
            for message in self.messages():
                if "number" in message:
                    self.answer(**message)
                elif self.functions[message["function"]].is_async:
                    running.add(future := asyncio.run_coroutine_threadsafe(self.run_async(message), self.loop))
                    future.add_done_callback(running.discard)
                else:
                    self.waiting.put(message)
        finally:
            self.waiting.put(None)

    def begin(self, message: dict[str, Any]) -> tuple[Function, Episode]:
        def ask(question: dict[str, Any]) -> Future[Any]:
            number = next(self.numbers)
            future = self.asked[number] = Future[Any]()
            self.send(message["call"], asked={"number": number, "question": question})
            return future

        episode = build(Episode, message["episode"], task=task(message["episode"]["task"]), _ask=ask, _figures=[])
        return self.functions[message["function"]], episode

    def end(self, message: dict[str, Any], value: Any, episode: Episode) -> None:
        self.send(message["call"], returned={"value": value, "figures": episode._figures})

    def answer(self, number: int, kind: str, value: Any) -> None:
        future = self.asked.pop(number)
        if not future.set_running_or_notify_cancel():
            return
        if kind in ("skip", "error"):
            future.set_exception(Skip(value) if kind == "skip" else ValueError(value))
        else:
            future.set_result(decode(kind, value))

    @contextmanager
    def reporting(self, call: int) -> Iterator[None]:
        try:
            yield
        except Skip as skip:
            self.send(call, skipped=str(skip))
        except BaseException as error:
            self.send(call, raised=describe(error))


def main(setup: dict[str, Any]) -> None:
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fork_worker(line)
    faulthandler.enable()
    if "tools" in setup:
        Worker(line).serve_tools(setup["path"], **setup["tools"])
    else:
        Worker(line).serve(setup)
