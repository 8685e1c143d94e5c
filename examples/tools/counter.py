"""An environment as TRL's `environment_factory` takes it. Its public methods are the tools."""

from typing import Any


class Counter:
    def reset(self, target: int, **row: Any) -> str:
        self.count, self.target = 0, target
        return f" The target is {target}."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much to add.

        Returns:
            The new count.
        """
        self.count += amount
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)
