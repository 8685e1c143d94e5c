"""Runs and sweeps with a callback for each step, and their folders as tables."""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._command import Command, Place, Settings, options, toml

Table = list[dict[str, Any]]
"""`pandas.DataFrame(table)` takes it as it is."""


@dataclass
class Step:
    run: Path
    """The folder of its run, or of its phase."""
    number: int
    metrics: dict[str, float | None]


class Run:
    """A run's folder, or a phase's, which may still be growing."""

    def __init__(self, folder: Place) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def metrics(self) -> Table:
        """A row for each step."""
        return self._table("metrics")

    def samples(self) -> Table:
        """A row for each answer or proposal, with its rewards."""
        return self._table("samples")

    def verdicts(self) -> Table:
        """A row for each criterion and answer."""
        return self._table("verdicts")

    def _table(self, name: str) -> Table:
        command = Command(["table", "--", self.folder, name], quiet=True)
        with command.input, command.output as lines:
            rows = [json.loads(line) for line in lines]
        if failure := command.failure():
            raise failure
        return rows


def run(
    scenario: Place,
    *,
    out: Place,
    data: Place | None = None,
    settings: Settings | None = None,
    resume: bool = False,
    on_step: Callable[[Step], object] | None = None,
) -> Run:
    """As `rubrium run`. On Ctrl-C, or if `on_step` raises, it saves a checkpoint before that goes on up."""
    follow(["run", *options(settings, out=out, data=data, resume=resume), "--", scenario], on_step)
    return Run(out)


def sweep(
    *scenarios: Place,
    out: Place,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    data: Place | None = None,
    settings: Settings | None = None,
    metrics: Sequence[str] = (),
    jobs: int | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Table:
    """As `rubrium sweep`. Returns the rows of its `results.csv`."""
    arguments = options(settings, out=out, seeds=seeds, data=data, jobs=jobs) + [f"--metric={key}" for key in metrics]
    arguments += [f"--vary={key}={','.join(map(toml, values))}" for key, values in (vary or {}).items()]
    follow(["sweep", *arguments, "--", *scenarios], on_step)
    with Path(out, "results.csv").open(newline="") as file:
        return [{name: number(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def number(cell: str) -> Any:
    with suppress(ValueError):
        return json.loads(cell) if cell else None
    return cell


def follow(arguments: Sequence[Place], on_step: Callable[[Step], object] | None) -> None:
    with tempfile.NamedTemporaryFile("rb") as steps:
        command = Command(arguments, RUBRIUM_STEPS=steps.name)
        command.input.close()
        with command.output, ThreadPoolExecutor(1) as reader:
            summary = reader.submit(command.output.read)
            try:
                unfinished, has_ended = b"", False
                while not has_ended:
                    with suppress(subprocess.TimeoutExpired):
                        has_ended = command.process.wait(timeout=0.1) is not None
                    *lines, unfinished = (unfinished + steps.read()).split(b"\n")
                    for folder, metrics in map(json.loads, lines):
                        if on_step:
                            on_step(Step(Path(folder), metrics["step"], metrics))
            except BaseException:
                stop(command)
                raise
            sys.stdout.write(summary.result().decode(errors="replace"))
    if failure := command.failure():
        raise failure


def stop(command: Command) -> None:
    """As Ctrl-C in a terminal does: the first saves a checkpoint, and a second stops at once."""
    while command.process.poll() is None:
        with suppress(KeyboardInterrupt, ProcessLookupError):
            os.killpg(command.process.pid, signal.SIGINT)
            command.process.wait()
