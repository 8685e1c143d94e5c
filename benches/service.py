"""Times a reward from Python and over HTTP: with checks, and against a judge that answers in a fixed time.

The peer is the `rubric` package with OpenAI's client, so this needs `pip install rubric openai`.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from served import ROOT, Judge, completion

os.environ.setdefault("RUBRIUM", str(ROOT / "target/release/rubrium"))
sys.path.insert(0, str(ROOT / "python"))
import rubrium  # noqa: E402

CHECKS = ["max_words(300)", "no_commas", 'includes("sea")', "min_sentences(2)", "has_digit"]
ANSWER = "The sea is wide and it is deep. " * 25
Grader = Callable[[dict[str, Any], list[str]], Awaitable[object]]


class Either(Judge):
    def reply(self, body: bytes) -> tuple[int, str]:
        return completion('{"criterion_status": "MET", "explanation": ""}' if b"criterion_status" in body else "Yes")


def judge(listener: socket.socket, latency: float) -> None:
    async def serve() -> None:
        await (await asyncio.start_server(Either(latency, 0).serve, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(serve())


@contextmanager
def served(*options: str) -> Iterator[int]:
    with subprocess.Popen([os.environ["RUBRIUM"], "serve", "--port=0", *options], stderr=subprocess.PIPE) as server:
        assert server.stderr
        yield int(server.stderr.readline().rpartition(b":")[2])
        server.terminate()


def latency(name: str, call: Callable[[], object]) -> None:
    times = []
    for _ in range(2000):
        started = time.perf_counter()
        call()
        times.append((time.perf_counter() - started) * 1000)
    print(f"{name}: median {statistics.median(times):.2f} ms, 99th percentile {sorted(times)[-20]:.2f} ms")


def with_checks(answers: int) -> None:
    task = {"prompt": "Describe the sea.", "rubric": [{"text": check, "check": check, "weight": 1} for check in CHECKS]}
    responses = [f"{ANSWER}{n}" for n in range(answers)]
    with rubrium.Reward() as reward:
        latency(f"checks on {answers}, Python", lambda: reward.grade(task, responses))
    with served() as port:
        connection = http.client.HTTPConnection("127.0.0.1", port)

        def post() -> object:
            connection.request("POST", "/score", json.dumps({"task": task, "responses": responses}).encode())
            return json.load(connection.getresponse())["rewards"]

        latency(f"checks on {answers}, HTTP", post)


def cpu_seconds(judge_id: int | None) -> float:
    """Of this process and its children, but for the judge."""
    children = [child for path in Path("/proc/self/task").glob("*/children") for child in path.read_text().split()]
    stats = [Path(f"/proc/{child}/stat").read_text().split() for child in children if int(child) != judge_id]
    return time.process_time() + sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")


async def with_judge(url: str, judge_id: int | None, options: argparse.Namespace) -> None:
    criteria, answers = [f"Criterion {n}." for n in range(10)], [f"{ANSWER}{n}" for n in range(8)]
    calls, spent = options.groups * len(criteria) * len(answers), {}

    async def measure(name: str, grade: Grader) -> None:
        started, cpu = time.monotonic(), cpu_seconds(judge_id)
        await asyncio.gather(
            *(grade({"prompt": f"Task {n}", "rubric": criteria}, answers) for n in range(options.groups))
        )
        share = calls / (time.monotonic() - started) / (options.concurrency / options.latency)
        spent[name] = cpu_seconds(judge_id) - cpu
        print(f"{name}: {share:.1%} of what the concurrency allows, {spent[name]:.2f} s of CPU for {calls} calls")

    settings = {"models.judge.cache": False, "models.judge.concurrency": options.concurrency}
    with rubrium.Reward(judge=url, settings=settings) as reward:
        await measure("Python", reward.grade_async)

    with served(f"--judge={url}", *(f"--set={key}={json.dumps(value)}" for key, value in settings.items())) as port:

        async def post(task: dict[str, Any], responses: list[str]) -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            body = json.dumps({"task": task, "responses": responses})
            head = f"POST /score HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            assert len(json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["rewards"]) == len(responses)
            writer.close()

        await measure("HTTP", post)

    await measure("rubric", peer(url, options.concurrency))
    print(", ".join(f"{name} takes {spent[name] / spent['rubric']:.1%} of its CPU time" for name in ["Python", "HTTP"]))


def peer(url: str, concurrency: int) -> Grader:
    from openai import AsyncOpenAI
    from rubric import PerCriterionOutput, Rubric
    from rubric.autograders import PerCriterionGrader

    client, slots = AsyncOpenAI(base_url=url, api_key="none"), asyncio.Semaphore(concurrency)

    async def generate(system_prompt: str, user_prompt: str) -> Any:
        messages: Any = [{"role": "system", "content": system_prompt}, {"role": "user", "content": user_prompt}]
        async with slots:
            reply = await client.chat.completions.create(model="judge", messages=messages)
        return PerCriterionOutput.model_validate_json(reply.choices[0].message.content)

    async def grade(task: dict[str, Any], responses: list[str]) -> object:
        rubric = Rubric.from_dict([{"requirement": text, "weight": 1} for text in task["rubric"]])
        grader = PerCriterionGrader(generate_fn=generate)
        return await asyncio.gather(*(rubric.grade(text, grader, query=task["prompt"]) for text in responses))

    return grade


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=64, help="each of 8 answers and 10 criteria")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--latency", type=float, default=0.2)
    options = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0))
    process = multiprocessing.Process(target=judge, args=(listener, options.latency), daemon=True)
    process.start()
    for answers in [1, 8, 80]:
        with_checks(answers)
    asyncio.run(with_judge(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", process.pid, options))


if __name__ == "__main__":
    main()
