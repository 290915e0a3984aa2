"""When each attempt reached which step."""

from __future__ import annotations

import itertools

from trainctl.agent.logs.step_formats import Reading
from trainctl.report.thinning import Sample

_MOST_POINTS = 512
_MOST_COUNTERS = 8


class Steps:
    """The steps of one attempt, as (time, step), oldest first. A long attempt's are a sample."""

    def __init__(self) -> None:
        self._sample = Sample(_MOST_POINTS)
        self._stride: float | None = None
        self.has_loss = False
        self.first = self.last = (0.0, 0.0)

    def add(self, time: float, step: float, has_loss: bool = False) -> None:
        count, previous = self._sample.count, self.last[1]
        if count and step < previous and count <= 2 and not self.has_loss:
            # Those were no steps, but such lines as `warmup step: 2000`.
            self._sample, self._stride, count = Sample(_MOST_POINTS), None, 0
        self.has_loss |= has_loss
        if count and step == previous:
            return
        self.last = max(time, self.last[0]), step
        self._sample.add(self.last)
        if not count:
            self.first = self.last
        elif count == 1 and step > previous:
            self._stride = step - previous

    @property
    def resumed_from(self) -> float:
        """The last step that it did not make itself. A trainer may print only every nth step."""
        step, stride = self.first[1], self._stride
        return step - (stride if stride and step % stride == 0 else 1)

    def time_of(self, step: float) -> float:
        """When it last had that step, or the nearer end of its time if it never did."""
        if step >= self.last[1]:
            return self.last[0]
        for (then, high), (earlier, low) in itertools.pairwise(reversed(self._sample.points)):
            if low <= step < high:
                return earlier + (then - earlier) * (step - low) / (high - low)
        return self.first[0]


class AttemptSteps:
    """Whatever counted upwards in one attempt's output: its lines, and each progress bar."""

    def __init__(self) -> None:
        self._counters: dict[int | None, tuple[object, Steps]] = {}

    def add(self, source: object, time: float, reading: Reading) -> None:
        """The first process to print a step with a loss speaks for all, else the first at all."""
        if reading.step is None:
            return
        has_loss = reading.loss is not None or reading.of_trainer
        speaker, steps = self._counters.get(reading.bar, (None, None))
        if steps is None or (speaker != source and has_loss and not steps.has_loss):
            if len(self._counters) >= _MOST_COUNTERS:
                del self._counters[min(self._counters, key=lambda k: _weight(self._counters[k][1]))]
            speaker, steps = self._counters[reading.bar] = source, Steps()
        if speaker == source:
            steps.add(time, reading.step, has_loss)

    @property
    def training(self) -> Steps | None:
        return max((steps for _, steps in self._counters.values()), key=_weight, default=None)


def _weight(steps: Steps) -> tuple[bool, float]:
    return steps.has_loss, steps.last[0] - steps.first[0]
