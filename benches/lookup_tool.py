"""The tool of tools.py's conversations. DELAY is how many seconds each call takes."""

import os
import random
import time
from pathlib import Path

WORDS = sorted({word for word in (Path(__file__).parents[1] / "LICENSE").read_text().split() if word.isalpha()})


def lookup(number: int, query: str) -> str:
    """Looks a topic up in the archive.

    Args:
        number: Which lookup this is, from 1 to 3.
        query: A few words on the topic.
    """
    time.sleep(float(os.environ.get("DELAY", 0)))
    found = " ".join(random.Random(f"{number} {query}").choices(WORDS, k=60))
    return f"{found}\n" + ("Now answer." if number == 3 else f"Now make lookup {number + 1}.")
