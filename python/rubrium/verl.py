"""verl's `compute_score`. Its `reward_kwargs` are those of `rubrium.Reward`, or the `url` of a `rubrium serve`."""

import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

from rubrium._command import Error, options
from rubrium._reward import Reward
from rubrium._service import encode

REWARDS: dict[str, Reward] = {}
LOCK = threading.Lock()


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    url: str | None = None,
    **given: Any,
) -> float:
    """verl doesn't pass the prompt on, so `extra_info` must have the task's `id`, or its `prompt` and its rubric."""
    task = {"data_source": data_source, "ground_truth": ground_truth, **(extra_info or {})}
    if url:
        [reward] = post(url, {"task": task, "response": solution_str})["rewards"]
    else:
        # verl adds arguments of its own.
        own = {name: given.get(name) for name in ["scenario", "data", "judge", "judge_model"]}
        with LOCK:
            key = repr(options(given.get("settings"), **own))
            scorer = REWARDS.get(key) or REWARDS.setdefault(key, Reward(**own, settings=given.get("settings")))
        [reward] = scorer.grade(task, solution_str).rewards
    if reward is None:
        raise Error("the scenario gave this answer no reward")
    return float(reward)


def post(url: str, request: dict[str, Any]) -> Any:
    asked = urllib.request.Request(f"{url.rstrip('/')}/score", encode(request).encode())
    if key := os.environ.get("RUBRIUM_API_KEY"):
        asked.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=900) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise Error(f"{url} answered {error.code}: {error.read().decode(errors='replace')}") from None
