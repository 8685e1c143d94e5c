"""Serves calls to tools and environments. Each conversation has a thread, so a slow call holds up no other."""

import asyncio
import inspect
import math
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rubrium._schema import describe_function


class Seat:
    """A thread with its environment. Conversations take turns in it, so an environment is made once and reset often."""

    def __init__(self) -> None:
        self.messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.environment: Any = None
        self.is_busy = False


class Tools:
    def __init__(
        self, functions: dict[str, Any], factory: Callable[[], Any] | None, most: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.functions, self.factory, self.most, self.loop = functions, factory, most, loop
        self.first = Seat()
        if factory:
            self.first.environment = factory()
            methods = dict(inspect.getmembers(type(self.first.environment), inspect.isfunction))
            if "reset" not in methods:
                raise TypeError("an environment needs a method `reset`")
            names = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
            functions = {name: getattr(self.first.environment, name) for name in names}
        self.schemas = [describe_function(name, function) for name, function in functions.items()]

    def serve(self, messages: Iterable[dict[str, Any]], answer: Callable[[int, Callable[[], Any]], None]) -> None:
        """The first seat is the main thread, which loaded the file."""

        def work(seat: Seat) -> None:
            for message in iter(seat.messages.get, None):
                answer(message["call"], partial(self.do, seat, message["do"], message["with"]))

        def listen() -> None:
            free, seats = [self.first], dict[int, Seat]()
            for message in messages:
                if message["do"] == "close":
                    seat = seats.pop(message["session"], None)
                    if seat and not seat.is_busy:
                        free.append(seat)
                    elif seat and seat is not self.first:  # its call was given up, and may never end
                        seat.messages.put(None)
                    continue
                if message["session"] not in seats:
                    if not free:
                        free.append(Seat())
                        threading.Thread(target=work, args=[free[0]], daemon=True).start()
                    seats[message["session"]] = free.pop()
                seats[message["session"]].is_busy = True
                seats[message["session"]].messages.put(message)
            self.first.messages.put(None)

        threading.Thread(target=listen, daemon=True).start()
        work(self.first)

    def do(self, seat: Seat, what: str, given: dict[str, Any]) -> Any:
        try:
            if what == "call":
                return self.call(seat, **given)
            if what == "reset":
                if seat.environment is None and self.factory:
                    seat.environment = self.factory()
                opening = self.finish(seat.environment.reset(**given))
                return "" if opening is None else self.text(opening)
            reward = self.finish(seat.environment.get_reward()) if hasattr(seat.environment, "get_reward") else None
            return None if reward is None or math.isnan(reward) else float(reward)
        finally:
            seat.is_busy = False

    def call(self, seat: Seat, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            function = getattr(seat.environment, name) if self.factory else self.functions[name]
            return {"text": self.text(self.finish(function(**arguments)))}
        except BaseException as error:  # even `sys.exit`, in code that the model wrote
            return {"text": self.text(str(error) or type(error).__name__), "failed": True}

    def finish(self, value: Any) -> Any:
        async def awaited() -> Any:
            try:
                return await value
            except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop, which all calls share
                raise RuntimeError(error) from error

        return asyncio.run_coroutine_threadsafe(awaited(), self.loop).result() if inspect.iscoroutine(value) else value

    def text(self, value: Any) -> str:
        """One character too many tells Rubrium that it was cut."""
        return str(value)[: self.most + 1]
