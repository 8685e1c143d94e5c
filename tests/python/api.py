"""The Python package, as its users call it. `python_api.rs` runs each function in a folder that it has prepared."""

import asyncio
import json
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import rubrium
from rubrium.verl import compute_score


@contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def grades(judge):
    """Prints each task's line, once every way of asking has given the same."""
    tasks = rows("tasks.jsonl")
    with rubrium.Reward(data="tasks.jsonl", judge=judge, settings={"models.judge.cache": False}) as reward:
        by_row = [reward.grade(task, task["responses"]) for task in tasks]
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda task: reward.grade(task["id"], task["responses"]), tasks)) == by_row

        async def together():
            asked = [reward.grade_async({"prompt": task["prompt"]}, task["responses"]) for task in tasks]
            return await asyncio.gather(*asked)

        assert asyncio.run(together()) == by_row
        copy = pickle.loads(pickle.dumps(reward))
        assert copy.grade(tasks[0] | {"note": float("nan")}, tasks[0]["responses"]) == by_row[0]
        with raises(rubrium.Error, "no task in --data has the id"):
            reward.grade("unknown", "Hi")
    with raises(rubrium.Error, "closed"):
        reward.grade(tasks[0], "Hi")
    for task, grade in zip(tasks, by_row, strict=True):
        options = {"data": "tasks.jsonl", "judge": judge, "reward_router_address": None}
        assert [
            compute_score("x", text, "", {"id": task["id"]}, **options) for text in task["responses"]
        ] == grade.rewards
        print(json.dumps({"id": grade.id, "score": grade.score, **grade.details, "rewards": grade.rewards}))
    assert "torch" not in sys.modules


def over_http(url):
    [task, *_] = rows("tasks.jsonl")
    print(json.dumps([compute_score("x", text, "", {"id": task["id"]}, url=url) for text in task["responses"]]))
    with raises(rubrium.Error, "400", "no task in --data"):
        compute_score("x", "Hi", "", {"id": "unknown"}, url=url)


def failures(judge):
    """The judge fails on `broken`, and never answers on `slow`."""
    with raises(rubrium.Error, "did you mean"):
        rubrium.Reward(settings={"nodes.grader.levls": 3}).grade({"prompt": "Hi"}, "Hi")
    reward = rubrium.Reward(judge=judge, settings={"models.judge": {"cache": False, "retries": 0}})
    good, broken, slow = ({"prompt": prompt, "rubric": ["It is kind."]} for prompt in ["good", "broken", "slow"])
    assert reward.grade(good, "Hi").rewards == [1.0]
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with raises(KeyboardInterrupt):
        reward.grade(slow, "Hi")
    with raises(rubrium.Error, "overloaded"):
        reward.grade(broken, "Hi")
    rubric = [good["rubric"]] * 3
    assert reward(["broken", "good", "good"], ["a", "b", "c"], rubric=rubric) == [None, 1.0, 1.0]
    with raises(rubrium.Error, "overloaded"):
        reward(["broken"] * 3, ["a", "b", "c"], rubric=rubric)
    with raises(rubrium.Error, "has no criteria"):
        reward(["good"], ["a"])

    reward._service._command.process.kill()
    with raises(rubrium.Error, "status -9"):
        reward.grade(slow, "Hi")


def runs():
    small = {"run": {"max_tasks": 8, "batch": 4, "epochs": 2}}
    seen = []
    run = rubrium.run("simulate", out="run", settings=small, on_step=seen.append)
    logged = rows("run/metrics.jsonl")
    assert [step.metrics for step in seen] == logged == run.metrics() and seen[-1].number == 4

    [first, *_] = rows("run/episodes.jsonl")
    own = [row for row in run.samples() if (row["step"], row["slot"], row["held_out"]) == (1, 0, False)]
    for node, samples, reward in [
        ("reasoner", "answers", "answer_reward"),
        ("generator", "proposals", "rubric_reward"),
    ]:
        expected = zip(first[samples], first["rewards"][reward]["rewards"], strict=True)
        found = [(row["text"], row[reward]) for row in own if row["node"] == node]
        assert found == [(sample["text"], value) for sample, value in expected]
    assert "rubric_reward" not in own[0]
    met = [row["met"] for row in run.verdicts() if (row["step"], row["slot"], row["node"]) == (1, 0, "grade_base")]
    expected = sum(first["verdicts"]["grade_base"]["rubrics"][0]["met"], [])
    assert met[: len(expected)] == expected
    with raises(rubrium.Error, "not a run's folder"):
        rubrium.Run("nowhere").metrics()
    with raises(rubrium.Error, "--resume"):
        rubrium.run("simulate", out="run")

    def interrupt(step):
        if step.number == 2:
            signal.raise_signal(signal.SIGINT)

    with raises(KeyboardInterrupt):
        rubrium.run("simulate", out="long", settings={"run.epochs": 10_000}, on_step=interrupt)
    steps = rubrium.Run("long").metrics()[-1]["step"]
    assert Path(f"long/checkpoints/step-{steps:06}").exists()

    seen.clear()
    table = rubrium.sweep(
        "simulate", out="sweep", vary={"run.window": [2, 8]}, seeds=2, settings=small, on_step=seen.append
    )
    assert len({step.run for step in seen}) == 4 and len(seen) == 4 * len(logged)
    assert len(table) >= 2 and any(isinstance(cell, float) for cell in table[0].values()), table


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
