"""Three roles. Each parameter is named after an input or an option of its node."""

import asyncio

from rubrium import Criterion, Episode, Sample


def brevity(answers: list[Sample], words: int) -> list[float]:
    return [max(0, 1 - len(answer.text.split()) / words) for answer in answers]


def topic_rubric(episode: Episode) -> list[Criterion]:
    topic = episode.task.fields["topic"]
    return [Criterion(f"Mentions {topic}", 2, check=f'includes("{topic}")'), Criterion("Counts", check="counts_to(2)")]


async def politeness(episode: Episode, answers: list[Sample]) -> list[float]:
    judge = episode.model("judge")
    return await asyncio.gather(*(judge.decide_async(f"Is this polite?\n\n{answer.text}") for answer in answers))
