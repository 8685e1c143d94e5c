"""Grades through a local server that answers in a fixed time: first faultless, then with three calls in ten failing."""

import argparse
import asyncio
import json
import random
import tempfile
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def completion(content: str | None, finish: str = "stop") -> tuple[int, str]:
    return 200, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish}]})


@dataclass
class Judge:
    latency: float
    failing: float
    arrivals: list[float] = field(default_factory=list)
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def reply(self, body: bytes) -> tuple[int, str] | None:
        """A verdict that follows from the prompt alone, or a fault. None hangs up."""
        prompt = json.loads(body)["messages"][-1]["content"]
        right, wrong = ("Yes", "No") if zlib.crc32(prompt.encode()) % 2 else ("No", "Yes")
        if self.chance.random() >= self.failing:
            return completion(right)
        faults = [(429, "{}"), (500, "{}"), (503, "<html>"), None, (200, '{"choi'), completion(None)]
        faults += [completion(wrong, "length"), completion("Hard to say."), completion("Verdict: Yes\nVerdict: No")]
        return self.chance.choice(faults)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                reply: tuple[int, str] | None = (200, '{"data": [{"id": "judge"}]}')
                if head.startswith(b"post"):
                    body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                    self.arrivals.append(time.monotonic())
                    await asyncio.sleep(self.latency)
                    reply = self.reply(body)
                if reply is None:
                    break
                headers = f"content-type: application/json\r\ncontent-length: {len(reply[1])}"
                writer.write(f"HTTP/1.1 {reply[0]} X\r\n{headers}\r\n\r\n{reply[1]}".encode())
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        writer.close()


async def grade(judge: Judge, rubrium: Path, tasks: Path, concurrency: int) -> tuple[list[object], float]:
    """Each task's verdicts, and the seconds that the whole command took."""
    server = await asyncio.start_server(judge.serve, "127.0.0.1", 0, backlog=4096)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    settings = ["--set", "models.judge.cache=false", "--set", f"models.judge.concurrency={concurrency}"]
    started = time.monotonic()
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        rubrium, "grade", "--data", tasks, "--judge", url, *settings, stdout=pipe, stderr=pipe
    )
    lines, errors = await process.communicate()
    seconds = time.monotonic() - started
    server.close()
    if process.returncode:
        raise SystemExit(errors.decode())
    return [json.loads(line)["met"] for line in lines.splitlines()], seconds


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rubrium", type=Path, default=ROOT / "target/release/rubrium")
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--latency", type=float, default=0.2)
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks = Path(folder, "tasks.jsonl")
        answers, rubric = [f"Answer {n}. " * 100 for n in range(8)], [f"Criterion {n}." for n in range(25)]
        rows = [{"prompt": f"Task {n}", "responses": answers, "rubric": rubric} for n in range(options.tasks)]
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        calls = options.tasks * len(answers) * len(rubric)

        clean, seconds = await grade(Judge(options.latency, 0), options.rubrium, tasks, options.concurrency)
        allowed = options.concurrency / options.latency
        print(
            f"{calls} calls in {seconds:.1f} s: {calls / seconds / allowed:.1%} of the {allowed:.0f} a second allowed"
        )
        if not options.no_faults:
            judge = Judge(options.latency, 0.3)
            faulty, seconds = await grade(judge, options.rubrium, tasks, options.concurrency)
            whole = [(ours, theirs) for ours, theirs in zip(faulty, clean, strict=True) if ours is not None]
            same = sum(ours == theirs for ours, theirs in whole)
            print(f"with faults, {len(judge.arrivals)} calls in {seconds:.1f} s: ", end="")
            print(f"{len(whole)} of {len(clean)} episodes completed, {same} with the same verdicts")


if __name__ == "__main__":
    asyncio.run(main())
