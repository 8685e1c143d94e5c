"""Trains SmolLM2-135M against a judge as slow as a step's sampling and training, without `lag` and then with it."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

from served import ROOT, Judge

SETTINGS = [
    'models.policy={weights="HuggingFaceTB/SmolLM2-135M-Instruct",sampling={max_tokens=16,ignore_eos=true}}',
    "models.judge={cache=false,concurrency=4096}",
    "run.batch=1",
]


async def seconds_per_step(rubrium: Path, latency: float, lag: int, steps: int) -> float:
    judge = Judge(latency, 0)
    server = await asyncio.start_server(judge.serve, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    settings = [*SETTINGS, f"models.judge.url={url}", f"run={{lag={lag},steps={steps}}}"]
    with tempfile.TemporaryDirectory() as folder:
        tasks, out = Path(folder, "tasks.jsonl"), Path(folder, "run")
        rows = [{"prompt": f"Tell me about the number {n}.", "rubric": ["A.", "B.", "C."]} for n in range(steps)]
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments = [f"--set={setting}" for setting in settings]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            rubrium, "run", "grpo", "--data", tasks, "--out", out, *arguments, stdout=pipe, stderr=pipe
        )
        _, errors = await process.communicate()
        if process.returncode:
            raise SystemExit(errors.decode())
        seconds: list[float] = [json.loads(line)["step_seconds"] for line in (out / "metrics.jsonl").open()]
    server.close()
    return sum(seconds) / steps


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rubrium", type=Path, default=ROOT / "target/release/rubrium")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    latency = await seconds_per_step(options.rubrium, 0, 0, options.steps // 2)
    without, under = [await seconds_per_step(options.rubrium, latency, lag, options.steps) for lag in (0, 1)]
    print(f"judge {latency:.2f} s; a step takes {without:.2f} s, and {under:.2f} s under lag: {without / under:.2f}x")


if __name__ == "__main__":
    asyncio.run(main())
