"""Kills runs at random moments, resumes them, and compares what they leave with an unbroken run."""

import argparse
import hashlib
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNS = {
    "simulated": ["simulate", "--set", "run={max_tasks=96,batch=16,epochs=2}", "--set", "eval={max_tasks=8,every=5}"],
    "real": ["evorubric-small", "--set", "run={max_tasks=2,batch=1,epochs=2}", "--set", "eval.max_tasks=2"],
}


def remains(folder: Path) -> list[object]:
    """The logs, less their times, and the last checkpoint's pools, weights and optimiser."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    metrics = [{key: value for key, value in json.loads(line).items() if "seconds" not in key} for line in lines]
    last = max((folder / "checkpoints").glob("step-*"))
    state = json.loads((last / "state.json").read_text())["state"]
    files = [folder / "episodes.jsonl", folder / "eval.jsonl", *sorted((last / "policy").rglob("*"))]
    files += sorted(folder.glob("model/*"))
    digests = [hashlib.sha1(path.read_bytes()).digest() for path in files if path.is_file()]
    return [metrics, state["stores"], state["position"], digests]


def run(command: list[str | Path], limit: float | None) -> float | None:
    """The seconds from its first line to its end, or None if it was killed `limit` seconds after that line."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        # Until then it has touched nothing.
        first = process.stderr.readline() if process.stderr else b""
        started = time.monotonic()
        try:
            _, rest = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    if process.returncode:
        raise SystemExit((first + rest).decode())
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("kills", type=int)
    parser.add_argument("--rubrium", type=Path, default=ROOT / "target/release/rubrium")
    options = parser.parse_args()
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command: list[str | Path] = [
            options.rubrium,
            "run",
            *RUNS[options.run],
            "--set",
            "run.checkpoint_every=1",
            "--out",
            out,
            "--resume",
        ]
        length, unbroken = run(command, None) or 0, remains(out)
        kills = in_checkpoint = runs = different = 0
        while kills < options.kills:
            shutil.rmtree(out)
            while run(command, chance.uniform(0, length * 0.6) if kills < options.kills else None) is None:
                kills += 1
                in_checkpoint += (out / "checkpoints/partial").exists()
            runs += 1
            different += remains(out) != unbroken
    print(f"{kills} kills, {in_checkpoint} leaving half a checkpoint, over {runs} runs: {different} ended differently")
    raise SystemExit(different > 0)


if __name__ == "__main__":
    main()
