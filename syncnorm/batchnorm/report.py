"""What `profile()` found."""

import json
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from syncnorm.table import format_table

_SHOWN = 4  # layers that wait longest, and as many with the widest gaps
_NOTICEABLE = 0.02  # of the profiled time


class Row(NamedTuple):
    """One layer on this rank.

    A gap is the distance of this rank's own statistic from that of all ranks, as a root mean square over the
    channels: the mean's in standard deviations, and the variance's as a share of the variance.
    """

    name: str
    calls: int  # in training mode
    kernel_seconds: float
    waiting_seconds: float
    mean_gap: float | None
    variance_gap: float | None


@dataclass
class Report:
    rows: list[Row] = field(default_factory=list)
    seconds: float = 0.0  # from the first timed pass to the last
    waiting_by_rank: dict[int, float] = field(default_factory=dict)

    @property
    def waiting_share(self) -> float | None:
        """The share of the time that this rank spent in allreduces."""
        return sum(row.waiting_seconds for row in self.rows) / self.seconds if self.seconds else None

    @property
    def slowest_rank(self) -> int | None:
        """The rank that the others wait for, if one stands out. It arrives last, and so waits least."""
        if len(self.waiting_by_rank) < 2:
            return None
        least, *others = sorted(self.waiting_by_rank.values())
        stands_out = statistics.median(others) - least > max(least, _NOTICEABLE * self.seconds)
        return min(self.waiting_by_rank, key=self.waiting_by_rank.__getitem__) if stands_out else None

    def json(self) -> str:
        job = {
            name: getattr(self, name)
            for name in ("seconds", "waiting_share", "slowest_rank", "waiting_by_rank")
        }
        return json.dumps(job | {"layers": [row._asdict() for row in self.rows]}, indent=1)

    def __str__(self) -> str:
        called = [row for row in self.rows if row.calls]
        lines = (
            [self._table(called), self._verdict()]
            if called
            else ["No synchronized layer ran in training mode."]
        )
        if idle := [row.name for row in self.rows if not row.calls]:
            names = ", ".join(idle[:_SHOWN]) + (f" and {len(idle) - _SHOWN} more" if idle[_SHOWN:] else "")
            lines.append(f"Never called in training mode, so frozen, unused or bypassed: {names}.")
        return "\n".join(lines)

    def _table(self, rows: list[Row]) -> str:
        longest = sorted(rows, key=lambda row: -row.waiting_seconds)[:_SHOWN]
        widest = sorted(rows, key=lambda row: -(row.mean_gap or 0))[:_SHOWN]
        columns = list(zip(*rows, strict=True))
        gaps = ([gap for gap in column if gap is not None] for column in columns[4:])
        total = Row(
            f"all {len(rows)} layers",
            *map(sum, columns[1:4]),
            *(statistics.fmean(column) if column else None for column in gaps),
        )
        cells = [
            (
                row.name,
                str(row.calls),
                *(f"{seconds * 1000:.1f}" for seconds in row[2:4]),
                *("-" if gap is None else f"{gap:.3f}" for gap in row[4:]),
            )
            for row in [*(row for row in rows if row in longest + widest), total]
        ]
        return format_table(
            [("layer", "calls", "kernels ms", "waiting ms", "mean gap", "variance gap"), *cells]
        )

    def _verdict(self) -> str:
        if self.waiting_share is None:
            return "A first step is not timed, since it compiles kernels. Profile two steps or more."
        verdict = f"Waiting for other ranks took {self.waiting_share:.1%} of {self.seconds:.3g} s."
        if self.slowest_rank is not None:
            most = max(self.waiting_by_rank.values()) / self.seconds
            return f"{verdict} The others wait for rank {self.slowest_rank}, up to {most:.1%} of the time."
        return f"{verdict} No rank stands out as the slow one." if self.waiting_by_rank else verdict
