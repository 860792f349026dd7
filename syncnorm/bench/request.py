"""One benchmark run, and the cases of suites.toml that it selects."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

_TABLES = tomllib.loads(Path(__file__).with_name("suites.toml").read_text("utf-8"))
SUITES: dict[str, Any] = _TABLES["suites"]
LAYER_SUITES = "layers", "bandwidth", "activations", "lrn"
_VARIANTS = "float32 contiguous", "float32 channels-last", "bfloat16 contiguous", "bfloat16 channels-last"


class Case(NamedTuple):
    network: str
    kind: str
    shape: str  # on each rank, as in 2x64x56x56
    dtype: str = "float32"
    layout: str = "contiguous"


@dataclass(frozen=True)
class Request:
    suites: list[str]
    device: str
    full: bool
    folder: str
    shapes: list[str]  # in place of the suites' own
    only: list[str]
    without: list[str]
    deadline: float  # by `time.time`
    command: str

    def path(self, suite: str, ranks: int) -> Path:
        """A filtered run has a file of its own, so that it never replaces a whole suite's data."""
        stem = f"{suite}-{ranks}" if suite == "scaling" else suite
        filtered = self.shapes or self.only or self.without
        return Path(self.folder, f"{stem}.filtered.json" if filtered else f"{stem}.json")

    def cases(self, suite: str, ranks: int) -> dict[Case, list[str]]:
        """With their contenders. torch is unusually slow on 1-D channels-last input, so that is left out."""
        return {
            case: grid["contenders"]
            for grid in [SUITES[suite] | overrides for overrides in SUITES[suite][self.device]]
            for case in self._expand(suite, grid, ranks)
            if case.layout == "contiguous" or case.shape.count("x") > 2
            if all(re.search(pattern, " ".join(case)) for pattern in self.only)
        }

    def _expand(self, suite: str, grid: dict[str, Any], ranks: int) -> Iterator[Case]:
        inputs, most = _TABLES["inputs"][grid["inputs"]], None if self.full else 1
        divisor = ranks if grid["kinds"] == ["strong"] else 1
        batches = [batch // divisor for batch in grid["batches"][:most] if batch % divisor == 0]
        for network in grid.get("networks", list(inputs))[:most]:
            shapes = self.shapes or [f"{batch}x{rest}" for rest, batch in product(inputs[network], batches)]
            label = "given" if self.shapes and suite in LAYER_SUITES else network
            for shape, variant, kind in product(shapes, grid.get("variants", _VARIANTS), grid["kinds"]):
                yield Case(label, kind, shape, *variant.split())
