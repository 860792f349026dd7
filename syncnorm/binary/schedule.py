"""Raises a model's ratio in stages."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from syncnorm.binary.layers import binary_layers
from syncnorm.binary.state import WHOLE, encode_ratio

PAPER_STAGES = (0.5, 0.75, 0.875, 1.0)


class RatioSchedule:
    """Splits `total_steps` evenly among `stages`, and sets the ratio of every binary layer in `model`.

    The first stage starts at once. Call `step()` after each optimizer step, or after each epoch if
    `total_steps` counts epochs. The last stage lasts beyond the end.
    """

    def __init__(self, model: nn.Module, total_steps: int, stages: Iterable[float] = PAPER_STAGES) -> None:
        self._layers = list(binary_layers(model).values())
        self.load_state_dict({"stages": stages, "total_steps": total_steps, "steps_taken": 0})

    @property
    def stage(self) -> int:
        """The index of the current stage."""
        return self._stage_at(self.steps_taken)

    @property
    def ratio(self) -> float:
        return self.stages[self.stage]

    def step(self) -> None:
        before = self.stage
        self.steps_taken += 1
        if self.stage != before:
            self._apply()

    def progress(self, step: int) -> float:
        """How far `step` is through its stage, from 0 to 1: for a learning rate that restarts with each."""
        stage = self._stage_at(step)
        start, end = (-(-index * self.total_steps // len(self.stages)) for index in (stage, stage + 1))
        return min((step - start) / (end - start), 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"stages": list(self.stages), "total_steps": self.total_steps, "steps_taken": self.steps_taken}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if missing := {"stages", "total_steps", "steps_taken"} - saved.keys():
            raise ValueError(f"not the state of a RatioSchedule: it lacks {sorted(missing)}")
        stages = tuple(encode_ratio(ratio) / WHOLE for ratio in saved["stages"])
        total_steps, steps_taken = operator.index(saved["total_steps"]), operator.index(saved["steps_taken"])
        if not 0 < len(stages) <= total_steps:
            raise ValueError(
                f"a schedule needs a stage, and a step for each, but got {len(stages)} stages "
                f"and total_steps={total_steps}"
            )
        if steps_taken < 0:
            raise ValueError(f"steps_taken cannot be negative, but got {steps_taken}")
        self.stages, self.total_steps, self.steps_taken = stages, total_steps, steps_taken
        self._apply()

    def _stage_at(self, step: int) -> int:
        return min(step * len(self.stages) // self.total_steps, len(self.stages) - 1)

    def _apply(self) -> None:
        for layer in self._layers:
            layer.ratio = self.ratio
