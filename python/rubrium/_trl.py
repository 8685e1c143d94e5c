"""A reward as TRL calls it: on a batch of completions, each with its row."""

import itertools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._command import Error
from ._service import encode

if TYPE_CHECKING:
    from ._reward import Reward

Sample = tuple[dict[str, Any], Any, int | None]
"""A row, its completion, and that one's count of tokens."""


def rewards(
    reward: "Reward", prompts: Sequence[Any], completions: Sequence[Any], given: dict[str, Any]
) -> list[float | None]:
    ids, state = given.pop("completion_ids", None), given.pop("trainer_state", None)
    # TRL doesn't say whether it is evaluating, but one of its arguments is a method of the trainer.
    trainer = getattr(given.get("log_metric"), "__self__", None)
    is_training = trainer is None or trainer.model.training
    columns = {name: values for name, values in given.items() if isinstance(values, list) and name != "environments"}
    own: list[Sample] = [
        ({name: values[n] for name, values in columns.items()} | {"prompt": prompt}, completion, ids and len(ids[n]))
        for n, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
    ]
    ranks = sys.modules.get("torch.distributed")
    if not (ranks and ranks.is_available() and ranks.is_initialized()):
        return score(reward, own, state, is_training)

    # A group may be split between ranks, and only the first one's state is saved. So that one scores them all.
    shares: list[Any] = [None] * ranks.get_world_size()
    ranks.all_gather_object(shares, own)
    outcome: list[Any] = [None]
    if ranks.get_rank() == 0:
        try:
            outcome = [score(reward, list(itertools.chain(*shares)), state, is_training)]
        except Error as error:
            outcome = [error]
    ranks.broadcast_object_list(outcome)
    if isinstance(outcome[0], Error):
        raise outcome[0]
    return list(outcome[0][sum(map(len, shares[: ranks.get_rank()])) :][: len(own)])


def score(reward: "Reward", samples: list[Sample], state: Any, is_training: bool) -> list[float | None]:
    more: dict[str, Any] = {"evolve": is_training}
    if state is not None:
        more |= {"step": state.global_step + 1, "progress": state.global_step / max(state.max_steps, 1)}
        # The trainer writes this dictionary in each checkpoint, and makes a new one when it begins or resumes.
        saved = state.stateful_callbacks.setdefault(f"rubrium/{reward.__name__}", {})
        if saved is not reward._start().mirror:
            reward.pools = reward._start().mirror = saved

    asked = []
    for _, group in itertools.groupby(samples, key=lambda sample: encode(sample[0])):
        rows, completions, tokens = zip(*group, strict=True)
        counts = None if None in tokens else tokens
        asked.append((len(rows), reward._score(rows[0], completions, more | {"tokens": counts})))
    found: list[float | None] = []
    failures = []
    for size, future in asked:
        try:
            found += future.result()["rewards"]
        except Error as error:
            if error.cause is None:
                raise
            failures.append(error)
            found += [None] * size
    if failures and len(failures) == len(asked):
        raise failures[0]
    if failures:
        print(f"rubrium: {len(failures)} of {len(asked)} groups have no reward: {failures[0]}", file=sys.stderr)
    return found
