"""A check takes the answer, then the arguments that a criterion gives it."""

import re


def counts_to(answer: str, least: int) -> bool:
    return any(float(digits) >= least for digits in re.findall(r"[0-9]+", answer))
