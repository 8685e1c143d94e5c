"""Copies a run's logs to Weights & Biases, in a process of its own, so that nothing that W&B does can harm the run.

Standard input has the setup as a line of JSON, and then the number of each step once it is in the logs.
"""

import fcntl
import json
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STEP = re.compile(rb'\{"step":(\d+)')
# Each table is an upload of its own, so there are few, and they are small.
TABLE_EVERY = 10
TASKS_IN_TABLE = 8


class Log:
    """A file of JSON lines in the order of their steps, which is still growing."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")

    def until(self, last: int) -> Iterator[tuple[int, bytes]]:
        """The lines not yet read, each with its step."""
        while line := self.file.readline():
            found = STEP.match(line)
            if not line.endswith(b"\n") or (found and int(found[1]) > last):
                self.file.seek(-len(line), 1)
                return
            if found:
                yield int(found[1]), line


def answers(log: Log, step: int, scored: dict[str, list[str]]) -> list[dict[str, Any]]:
    """A row for each answer to a step's first tasks. `scored` has the outputs that score each node's answers."""
    rows = []
    lines = [line for number, line in log.until(step) if number == step]
    for episode in map(json.loads, lines[:TASKS_IN_TABLE]):
        rewards = {output: group["rewards"] for output, group in episode.get("rewards", {}).items()}
        numbers = {**episode.get("scores", {}), **rewards}
        for node, outputs in scored.items():
            for n, answer in enumerate(answer for answer in episode["answers"] if answer["node"] == node):
                row = {"task": episode["task"], "question": episode["question"], "node": node}
                scores = {f"{name}/value": numbers[name][n] for name in outputs if n < len(numbers.get(name, []))}
                rows.append({**row, "answer": answer["text"], "tokens": answer["tokens"], **scores})
    return rows


def send(setup: dict[str, Any], steps: Iterator[int]) -> None:
    from wandb import Settings, Table, init

    folder = Path(setup["folder"])
    (folder / "wandb").mkdir(exist_ok=True)
    # The sender of a run that was killed may still be finishing.
    lock = (folder / "wandb/.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    note = folder / "wandb/sent.json"
    sent = json.loads(note.read_text()) if note.exists() else {}
    if setup["is_fresh"] or sent.get("project") != setup["project"]:
        sent = {"project": setup["project"], "id": uuid.uuid4().hex[:12], "step": -1}
    entity, _, project = setup["project"].rpartition("/")
    run = init(
        entity=entity or None,
        project=project,
        id=sent["id"],
        name=setup["folder"],
        config=setup["scenario"],
        dir=folder,
        resume="allow" if sent["step"] >= 0 else None,
        allow_val_change=True,
        settings=Settings(console="off", quiet=True),
    )
    metrics, episodes, held_out = (Log(folder / name) for name in setup["logs"])
    for step, line in (found for last in steps for found in metrics.until(last)):
        if step <= sent["step"]:
            continue
        row = {key: value for key, value in json.loads(line).items() if value is not None}
        is_evaluated = "eval/score" in row
        is_due = is_evaluated or step == 1 or step % TABLE_EVERY == 0
        for name, log, is_shown in [("samples", episodes, is_due), ("eval/samples", held_out, is_evaluated)]:
            if rows := answers(log, step, setup["scored"]) if is_shown else []:
                columns = list({column: None for cells in rows for column in cells})
                row[name] = Table(columns=columns, data=[[cells.get(key) for key in columns] for cells in rows])
        run.log(row, step=step, commit=True)
        sent["step"] = step
        note.with_suffix(".partial").write_text(json.dumps(sent))
        note.with_suffix(".partial").replace(note)
    run.finish()


if __name__ == "__main__":
    try:
        send(json.loads(sys.stdin.readline()), map(int, sys.stdin))
    except ImportError as error:
        sys.exit(f"warning: run.wandb needs the package: {sys.executable} -m pip install wandb ({error})")
    except Exception as error:
        sys.exit(f"warning: W&B failed, and the run goes on without it. {type(error).__name__}: {error}")
