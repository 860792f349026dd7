"""The data files, and the figures that follow from them."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from syncnorm.bench.cases import COPIES, OURS, PASSES, SUITES, Case
from syncnorm.bench.tables import duration

FORMAT = 1
OUT_OF_TIME = "not run: the time limit had passed"


@dataclass(frozen=True)
class Row:
    case: Case
    results: dict[str, dict[str, Any]]
    threads: int

    def value(self, name: str, key: str = "seconds") -> float | None:
        return self.results.get(name, {}).get(key)

    def speedup(self, peer: str, ours: str = OURS) -> float | None:
        return divide(self.value(peer), self.value(ours))

    def copy_seconds(self) -> float | None:
        return min(filter(None, map(self.value, COPIES)), default=None)

    def bandwidth_share(self, name: str = OURS) -> float | None:
        copy = self.copy_seconds()
        return copy and divide(copy * PASSES[self.case.feature] / 2, self.value(name))

    def problems(self) -> dict[str, str]:
        return {name: result["problem"] for name, result in self.results.items() if "problem" in result}

    def ours_failed(self) -> bool:
        """The other forms may lack something outside syncnorm, such as a compiler, but not be wrong."""
        return any(
            problem != OUT_OF_TIME if name == OURS else name.startswith(OURS) and problem.startswith("wrong")
            for name, problem in self.problems().items()
        )

    def progress(self) -> str:
        times = [f"{name} {duration(self.value(name))}" for name in self.results if self.value(name)]
        problems = [f"{name} {problem}" for name, problem in self.problems().items()]
        return f"{self.case.name}: {'; '.join(times + problems) or 'done'}"


@dataclass(frozen=True)
class Data:
    suite: str
    about: dict[str, Any]  # the hardware, versions, command and allocator settings
    rows: list[Row]

    def save(self, path: Path) -> None:
        """One case a line. The old file stays until the new one is whole."""
        head = json.dumps({"format": FORMAT, "suite": self.suite, "about": self.about})
        rows = ",\n".join(json.dumps(asdict(row), separators=(",", ":")) for row in self.rows)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{head[:-1]}, "rows": [\n{rows}\n]}}\n')
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Data":
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']}, and this release reads {FORMAT}")
            rows = [
                Row(Case(**{key: _frozen(value) for key, value in row.pop("case").items()}), **row)
                for row in content["rows"]
            ]
            return cls(content["suite"], content["about"], rows)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a data file of syncnorm bench: {error}") from None


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def load_folder(folder: Path) -> list[Data]:
    """The whole suites in a folder, in running order."""
    paths = [path for suite in SUITES for path in folder.glob(f"{suite}*.json") if "." not in path.stem]
    return sorted(
        map(Data.load, paths), key=lambda data: (list(SUITES).index(data.suite), data.about["ranks"])
    )


def rows_of(datasets: list[Data], suite: str, **fields: Any) -> list[Row]:
    return where([row for data in datasets if data.suite == suite for row in data.rows], **fields)


def where(rows: list[Row], **fields: Any) -> list[Row]:
    return [row for row in rows if all(getattr(row.case, key) == value for key, value in fields.items())]


def divide(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Of the values that were measured."""
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None


def mean_speedup(rows: list[Row], peer: str, ours: str = OURS) -> float | None:
    return geometric_mean(row.speedup(peer, ours) for row in rows)
