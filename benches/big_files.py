"""Times a simulated run of one step on a task file of 1 GB, and takes its peak memory.

Usage: big_files.py RUBRIUM KIND..., where KIND is jsonl, json, csv, parquet or tiny. Rows are HealthBench's in shape
and size (11 criteria, about 5 kB), but for `tiny`, which is JSON Lines of 100 bytes a row.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

SIZE = 10**9
random.seed(0)
WORDS = ["".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(2, 9))) for _ in range(5000)]


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def row() -> dict[str, Any]:
    criterion = {"points": 5, "tags": ["level:example", "axis:accuracy"]}
    return {
        "prompt": [{"role": role, "content": text(60)} for role in ("user", "assistant", "user")],
        "rubrics": [{"criterion": text(40), **criterion} for _ in range(11)],
        "example_tags": ["theme:hedging"],
    }


def write(kind: str, path: Path) -> None:
    """Repeats a block of rows that have no ids, so each is still a task of its own."""
    rows = [row() for _ in range(4000)]
    if kind == "tiny":
        rows = [{"prompt": text(12)[:40], "rubric": [text(12)[:30]]} for _ in range(100_000)]
    if kind == "parquet":
        table = pa.Table.from_pylist(rows)
        with pq.ParquetWriter(path, table.schema, compression="snappy") as writer:
            while path.stat().st_size < SIZE:
                writer.write_table(table)
        return
    lines = [json.dumps(one) for one in rows]
    with path.open("w", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerows([list(rows[0]), *([json.dumps(cell) for cell in one.values()] for one in rows)])
            file.flush()
            block = path.read_text().partition("\n")[2]
        else:
            block = ",\n".join(lines) + ",\n" if kind == "json" else "\n".join(lines) + "\n"
        file.write("[" if kind == "json" else "")
        while file.tell() < SIZE:
            file.write(block)
        file.write(lines[0] + "]" if kind == "json" else "")


for kind in sys.argv[2:]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"tasks.{kind.replace('tiny', 'jsonl')}"
        # In a child, since a process starts with its parent's peak memory.
        if os.fork() == 0:
            write(kind, path)
            os._exit(0)
        os.wait()
        started = time.monotonic()
        one_step = ["--set", "run.steps=1", "--set", "remove=['eval']", "--out", f"{folder}/run"]
        process = subprocess.Popen(
            [sys.argv[1], "run", "simulate", "--data", path, *one_step], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(1)
        peak = usage.ru_maxrss
        seconds = time.monotonic() - started
        print(f"{kind}: {path.stat().st_size / 1e9:.2f} GB, {seconds:.1f} s, {peak * 1024 / 1e6:.0f} MB", flush=True)
