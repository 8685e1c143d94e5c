"""Scores IFBench with its own checkers. Put a checkout of allenai/IFBench on PYTHONPATH."""

import evaluation_lib
from rubrium import Episode, Sample


def follows_all(episode: Episode, answers: list[Sample]) -> list[bool]:
    row = episode.task.fields
    # Every row has every instruction's arguments, with null for those that don't apply.
    kwargs = [{name: value for name, value in given.items() if value is not None} for given in row["kwargs"]]
    example = evaluation_lib.InputExample(row["key"], row["instruction_id_list"], row["prompt"], kwargs)
    scores = []
    for answer in answers:
        responses = {example.prompt: answer.text}
        strict = evaluation_lib.test_instruction_following_strict(example, responses).follow_instruction_list
        loose = evaluation_lib.test_instruction_following_loose(example, responses).follow_instruction_list
        for name, followed in [("strict", strict), ("loose", loose)]:
            episode.measure(f"prompt_{name}", all(followed))
            episode.measure(f"instruction_{name}", sum(followed), len(followed))
        scores.append(all(strict))
    return scores
