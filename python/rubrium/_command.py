"""Finds and starts the `rubrium` binary, which has all the logic."""

import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution, requires
from pathlib import Path
from typing import Any

Place = str | os.PathLike[str]
Settings = Mapping[str, Any]
"""Keys of a scenario with their values, as `--set` takes them: `{"run.seed": 1}`."""


class Error(Exception):
    """What Rubrium refused or failed to do."""

    cause: str | None = None
    """Set where only this one call failed, as with `server_failed` or `unreadable_verdict`."""


def locate() -> tuple[str, dict[str, str]]:
    """The binary, and the environment to start it in. Only Python knows where torch is."""
    environment = {"RUBRIUM_PYTHON": sys.executable, **os.environ}
    if binary := os.environ.get("RUBRIUM"):
        return binary, environment
    # The small wheel has no libtorch, and so no requirement.
    for wanted in requires("rubrium") or []:
        torch = distribution("torch")
        # Any other libtorch would fail on a missing symbol, or worse, wouldn't fail.
        if wanted != f"torch=={torch.version.partition('+')[0]}":
            raise Error(
                f"Rubrium needs {wanted}, but {sys.prefix} has {torch.version}; "
                "give it its own environment, or install the wheel without libtorch"
            )
        folders = [str(torch.locate_file("torch/lib")), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return str(Path(__file__).parent / "bin" / "rubrium"), environment


def toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    if value is None:
        raise Error("a setting can't be None; to take a key out, list it under `remove`")
    return json.dumps(os.fspath(value) if isinstance(value, os.PathLike) else value, ensure_ascii=False)


def options(settings: Settings | None, **named: object) -> list[str]:
    """`True` is a bare flag, and `None` and `False` are left out."""
    given = {f"--{name.replace('_', '-')}": value for name, value in named.items() if value is not None}
    flags = [name if value is True else f"{name}={value}" for name, value in given.items() if value is not False]
    return flags + [f"--set={key}={toml(value)}" for key, value in (settings or {}).items()]


class Command:
    """A running command. What it says goes to `sys.stderr`, which a notebook shows."""

    def __init__(self, arguments: Sequence[Place], quiet: bool = False, **variables: str) -> None:
        binary, environment = locate()
        # A trainer's ranks are not its own.
        for name in ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]:
            environment.pop(name, None)
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only Python, which decides what it means.
        self.process = subprocess.Popen(
            [binary, *arguments],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment | variables,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        self._said: deque[str] = deque(maxlen=200)
        self._relay = threading.Thread(target=self._pass_on, args=[quiet], daemon=True)
        self._relay.start()

    def _pass_on(self, quiet: bool) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self._said.append(line.decode(errors="replace"))
                if not quiet:
                    sys.stderr.write(self._said[-1])

    def failure(self) -> Error | None:
        """Waits for it to end."""
        status = self.process.wait()
        self._relay.join(timeout=5)
        found = re.search(r"^error: (.*)", "".join(self._said), re.DOTALL | re.MULTILINE)
        return Error(found[1].strip() if found else f"rubrium ended with the status {status}") if status else None
