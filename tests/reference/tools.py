"""Tools with each kind of type hint, for their schemas to be compared with transformers'."""

from typing import Literal


def weather(city: str, unit: Literal["C", "F"] = "C", days: int | None = None) -> dict[str, float]:
    """Tells the weather.

    It may be wrong.

    Args:
        city: Where: a name,
            or a postcode.
        unit: Of temperature.
        days: How far ahead.

    Returns:
        Each day's temperature.
    """


async def total(numbers: list[float], exact: bool, base: int | str, mode: str):
    """Adds up.

    Args:
        numbers: All of them.
        exact: Whether to round.
        base: To write it in.
        mode: How to round. (choices: ["up", "down"])
    """


def now() -> str:
    """Tells the time."""
