"""Recomputes a run's scores, rewards and advantages from its verdicts, weights and formulas.

    python examples/recompute.py runs/evorubric

It reads only the run's folder, shares no code with Rubrium, and exits with 1 if anything differs. The scores of other
roles than `score` and `consensus` are taken as logged. It needs Python 3.11 and jinja2.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby, product
from pathlib import Path
from statistics import correlation, fmean, pstdev
from typing import Any

import tomllib
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment

Json = dict[str, Any]
# What a figure is, where it was logged, and what it comes to.
Claim = tuple[str, list[Any], list[Any]]

JINJA = SandboxedEnvironment(undefined=StrictUndefined)
JINJA.globals.update(min=min, max=max, abs=abs, sqrt=math.sqrt, exp=math.exp, log=math.log)
JINJA.globals["clamp"] = lambda value, low, high: min(max(value, low), high)
compiled: Callable[[str], Any] = cache(JINJA.compile_expression)


def counted_rows(rubric: Json) -> list[list[float]]:
    """The verdicts that scores are made of."""
    return list(rubric.get("soft") or rubric.get("met") or [])


def varies(values: list[float]) -> bool:
    """By more than single precision's rounding."""
    return bool(values) and max(values) - min(values) > 1e-12 + 5e-7 * max(map(abs, values))


def mean_of(vectors: list[list[float]], length: int) -> list[float]:
    return [fmean(column) for column in zip(*vectors, strict=True)] if vectors else [0.0] * length


def counted(sample: Json) -> Json:
    calls = [call for turn in sample.get("turns", []) for call in turn["calls"]]
    return {"tool_calls": len(calls), "tool_errors": sum("failed" in call for call in calls)}


def rubric_scores(rubric: Json, answers: int, options: Json) -> list[float]:
    rows = [
        (
            criterion["weight"] * math.prod(options.get("scale", {}).get(tag, 1) for tag in criterion["tags"]),
            met if options.get("all") else counted,
        )
        for criterion, met, counted in zip(rubric["criteria"], rubric["met"], counted_rows(rubric), strict=True)
        if "only" not in options or options["only"] in criterion["tags"]
        if varies(counted) or not options.get("discriminating_only")
    ]
    if options.get("all"):
        return [float(bool(rows) and all(met[n] == (weight > 0) for weight, met in rows)) for n in range(answers)]
    merits, faults = (sum(max(sign * weight, 0) for weight, _ in rows) for sign in (1, -1))
    whole = {"larger": max(merits, faults), "positive": merits, "nothing": 1}[options.get("over", "larger")]
    return [sum(weight * met[n] for weight, met in rows) / (whole or 1) for n in range(answers)]


def normalised(samples: list[Json], numbers: list[Any], scale: Callable[[list[float]], float]) -> list[Any]:
    """Each number less its group's mean, over its group's scale. A missing one stays so."""
    found: list[float | None] = []
    for _, group in groupby(zip(samples, numbers, strict=True), lambda pair: pair[0].get("group")):
        own = [number for _, number in group]
        scored = [number for number in own if number is not None]
        found += [one if one is None else (one - fmean(scored)) / scale(scored) if varies(scored) else 0 for one in own]
    return found


def is_nested(nodes: Json, source: str) -> bool:
    node = nodes[source.split(".")[0]]
    inputs = node.get("inputs", {})
    # A reward's other inputs gather what nested nodes send.
    sources = [inputs["samples"]] if node["type"] == "reward" else inputs.values()
    return "for_each" in inputs or any(is_nested(nodes, source) for source in sources)


def seen_by_formulas(rubric: Json) -> Json:
    weights = Counter(abs(criterion["weight"]) for criterion in rubric["criteria"] + rubric.get("rejected", []))
    return {
        "parsed": rubric["origin"] != "malformed",
        "proposed": weights.total(),
        "kept": len(rubric["criteria"]),
        "commonest_weight_share": max(weights.values(), default=0) / max(weights.total(), 1),
        "scores": rubric_scores(rubric, len(rubric["met"][0]), {}) if rubric.get("met") else [],
        "discriminating": sum(map(varies, counted_rows(rubric))),
    }


class Episode:
    """Each node's work is checked against its logged inputs, so a whole chain holds if each link does."""

    def __init__(self, record: Json, nodes: Json, parent: "Episode | None" = None) -> None:
        self.record, self.nodes, self.parent = record, nodes, parent
        self.nested = [Episode(nested, nodes, self) for nested in record.get("nested", [])]

    def results(self, source: str, author: str, count: int) -> list[Json]:
        """What a formula sees of a nested node, for each task that `author` wrote."""
        by_number = {one.record["task"]: one for one in self.nested}
        seen = []
        for n in range(count):
            one = by_number.get(f"{self.record['task']}/{author}/{n}")
            sent = one and (one.find("scores", source) or (one.find("rewards", source) or {}).get("rewards"))
            own = [score for score in sent or [] if score is not None]
            figures: Json = {"mean": fmean, "std": pstdev, "min": min, "max": max}
            seen.append({"count": len(own)} | {name: of(own) if own else 0 for name, of in figures.items()})
        return seen

    def find(self, kind: str, source: str) -> Any:
        """A source names a node, and perhaps its output. The log names the output only if the node has several."""
        outputs = self.record.get(kind, {})
        node = source.split(".")[0]
        names = [name for name in outputs if name in (source, node) or name.startswith(f"{source}.")]
        return outputs[names[0]] if names else None

    def given(self, kind: str, source: str) -> Any:
        """An input, which a nested episode may have from its parent."""
        own = self.find(kind, source)
        return self.parent.find(kind, source) if own is None and self.parent else own

    def entries(self, source: str, count: int) -> list[Any]:
        """What a formula sees of an input, for each sample."""
        if not source.endswith(".samples") and (tasks := self.find("tasks", source)):
            return [{"parsed": bool(one["task"]), "similar": one["similar"]} for one in tasks]
        if (scores := self.find("scores", source)) is not None:
            return list(scores)
        if group := self.find("rewards", source):
            return list(group["rewards"])
        if verdicts := self.find("verdicts", source):
            return [seen_by_formulas(rubric) for rubric in verdicts["rubrics"]]
        if not source.endswith(".samples") and (rubrics := self.find("rubrics", source)):
            return [seen_by_formulas(rubric) for rubric in rubrics]
        return self.samples(source) or [self.given("json", source)] * count

    def samples(self, source: str) -> list[Json]:
        every = self.record["answers"] + self.record["proposals"]
        # A conversation's other speakers go by their ports.
        node = source if any(one["node"] == source for one in every) else source.split(".")[0]
        return [
            {"turns": [], **one, "index": n} | counted(one)
            for n, one in enumerate(one for one in every if one["node"] == node)
        ]

    def score(self, name: str, node: Json) -> Iterator[Claim]:
        if (logged := self.find("scores", name)) is None:
            return
        verdicts = self.find("verdicts", node["inputs"]["verdicts"])
        answers = 1 if verdicts["paired"] else verdicts["answers"]
        each = [rubric_scores(rubric, answers, node) for rubric in verdicts["rubrics"]]
        scores = [own for (own,) in each] if verdicts["paired"] else mean_of(each, answers)
        if node.get("min_max"):
            scores = [(one - min(scores)) / (max(scores) - min(scores)) if varies(scores) else 0 for one in scores]
        low, high = node.get("range", (0, 1))
        yield "scores", logged, [low + (high - low) * score for score in scores]

    def consensus(self, name: str, node: Json) -> Iterator[Claim]:
        if (logged := self.find("scores", f"{name}.rho")) is None:
            return
        verdicts = self.find("verdicts", node["inputs"]["verdicts"])
        vectors = [rubric_scores(rubric, verdicts["answers"], {}) for rubric in verdicts["rubrics"]]
        rho = []
        for n, own in enumerate(vectors):
            peers = mean_of([peer for peer in vectors[:n] + vectors[n + 1 :] if varies(peer)], len(own))
            rho.append(correlation(own, peers) if varies(own) and varies(peers) else 0.0)
        yield "scores", logged, rho
        # By the logged ρ, which is now vouched for, lest rounding fall on the other side of the threshold.
        rows = zip(verdicts["rubrics"], vectors, logged, strict=True)
        eligible = [rubric for rubric, own, rho in rows if varies(own) and rho > node["threshold"]]
        yield "eligible proposals", self.find("verdicts", f"{name}.eligible")["rubrics"], eligible

    def reward(self, name: str, node: Json) -> Iterator[Claim]:
        if (logged := self.find("rewards", name)) is None:
            return
        samples = self.samples(node["inputs"]["samples"])
        inputs = {port: self.entries(source, len(samples)) for port, source in node["inputs"].items()}
        inputs["samples"] = samples
        for port, source in node["inputs"].items():
            if not self.parent and is_nested(self.nodes, source):
                inputs[port] = self.results(source, node["inputs"]["samples"].split(".")[0], len(samples))
        for port in node.get("normalise", []):
            inputs[port] = normalised(samples, inputs[port], lambda scored: pstdev(scored) + 1e-6)
        formulas = [*node.get("terms", {}).items(), ("", node["formula"])]
        context = {key: self.record.get(key) for key in ("step", "progress")} | {"task": self.record.get("fields", {})}
        found: dict[str, list[float | None]] = {term: [] for term, _ in formulas}
        for n, reward in enumerate(logged["rewards"]):
            own = {port: entries[n] for port, entries in inputs.items()}
            # A missing score counts as 0, unless the sample was left with no reward at all.
            is_unscored = reward is None and None in own.values()
            variables = context | {port: 0 if value is None else value for port, value in own.items()}
            for term, formula in formulas:
                value = None if is_unscored else compiled(str(formula))(variables)
                variables[term] = float(value or 0)
                found[term].append(None if value is None else variables[term])
        yield "rewards", logged["rewards"], found.pop("")
        for term, values in logged["terms"].items():
            yield "terms", values, found.get(term) or inputs[term]

    def learner(self, name: str, node: Json) -> Iterator[Claim]:
        def scale(scored: list[float]) -> float:
            return 1.0 if node.get("loss") == "dr_grpo" else pstdev(scored) + float(node.get("advantage_epsilon", 1e-6))

        for port, logged in self.record.get("advantages", {}).get(name, {}).items():
            rewards = self.find("rewards", node["inputs"][port])["rewards"]
            samples = self.samples(self.nodes[node["inputs"][port].split(".")[0]].get("inputs", {}).get("samples", ""))
            found = normalised(samples or [{}] * len(rewards), rewards, scale)
            yield "advantages", logged, [one or 0.0 for one in found]

    def claims(self, name: str, node: Json) -> Iterator[Claim]:
        roles = {"score": self.score, "consensus": self.consensus, "reward": self.reward, "learner": self.learner}
        if node["type"] in roles:
            yield from roles[node["type"]](name, node)


def agree(logged: Any, found: Any) -> bool:
    if isinstance(logged, int | float) and isinstance(found, int | float):
        return math.isclose(logged, found, rel_tol=1e-9, abs_tol=1e-9)
    return bool(logged == found)


def main(folder: Path) -> int:
    nodes = tomllib.loads((folder / "scenario.toml").read_text("utf-8"))["nodes"]
    checked: Counter[str] = Counter()
    differences = 0
    for log in ("episodes.jsonl", "eval.jsonl"):
        with (folder / log).open("rb") as lines:
            for number, line in enumerate(lines, 1):
                outer = Episode(json.loads(line), nodes)
                for episode, (name, node) in product([outer, *outer.nested], nodes.items()):
                    for what, logged, found in episode.claims(name, node):
                        checked[what] += len(logged)
                        if len(logged) != len(found) or not all(map(agree, logged, found)):
                            differences += 1
                            print(f"{log}:{number}: the {what} of `{name}` are {logged}, but come to {found}")
    counts = ", ".join(f"{count} {what}" for what, count in checked.items())
    print(f"Recomputed {counts or 'nothing'}: {differences} differences")
    return int(differences > 0 or not checked)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
