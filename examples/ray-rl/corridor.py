"""A corridor with a reward at its right end, and the episodes that a policy plays in it."""

import math
import random

LENGTH, MOVES = 6, 10


def chance_of_right(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


class Player:
    """It lives on one node, and plays whichever policy it is sent."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def play(self, policy: list[float], episodes: int) -> list[tuple[float, list[float]]]:
        """Each episode's reward, and the gradient of its log-probability."""
        return [self._episode(policy) for _ in range(episodes)]

    def _episode(self, policy: list[float]) -> tuple[float, list[float]]:
        place, gradient = 0, [0.0] * LENGTH
        for _ in range(MOVES):
            chance = chance_of_right(policy[place])
            goes_right = self._random.random() < chance
            gradient[place] += goes_right - chance
            place = max(place + (1 if goes_right else -1), 0)
            if place == LENGTH:
                return 1.0, gradient
        return 0.0, gradient
