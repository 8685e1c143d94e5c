"""Prints, as JSON, what the `wandb` package wrote in its offline mode for a run's folder: an entry for each process."""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


def records(path: Path) -> Iterator[Any]:
    """The file is a LevelDB log, after a header of its own."""
    data, at, record = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
        if kind in (WHOLE, LAST):
            yield Record.FromString(record)
            record = b""


def read(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"rows": []}
    for record in records(path):
        if record.HasField("run"):
            config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
            found |= {"id": record.run.run_id, "entity": record.run.entity, "project": record.run.project}
            found["config"] = config
        if record.HasField("history"):
            row = {}
            for item in record.history.item:
                name, *within = item.nested_key or [item.key]
                value = json.loads(item.value_json)
                if within == ["path"] or isinstance(value, dict):
                    row[name] = json.loads((path.parent / "files" / (value if within else value["path"])).read_text())
                elif not within:
                    row[name] = value
            found["rows"].append(row)
    return found


if __name__ == "__main__":
    json.dump([read(path) for path in sorted(Path(sys.argv[1]).glob("wandb/offline-run-*/*.wandb"))], sys.stdout)
