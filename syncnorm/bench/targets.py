"""The project's speed targets, and the measured figure for each."""

from collections.abc import Callable
from dataclasses import dataclass

from syncnorm.bench import cases
from syncnorm.bench.cases import FAIRSCALE, OURS, TORCH, TORCH_SYNC, TUNED
from syncnorm.bench.results import Data, Row, divide, geometric_mean, mean_speedup, rows_of, where
from syncnorm.bench.tables import MISSING, duration, percent, table, times

Figures = dict[str, float | None]  # by label; the worst of them decides
Measure = Callable[[list[Data]], Figures]
Text = Callable[[float | None], str]


@dataclass(frozen=True)
class Target:
    title: str
    measure: Measure
    must: float
    goal: float | None = None
    text: Text = times
    ceiling: bool = False  # lower is better

    def verdict(self, figures: list[float]) -> str:
        def holds(bound: float | None) -> bool:
            sign = -1 if self.ceiling else 1
            return bound is not None and all(sign * figure >= sign * bound for figure in figures)

        if not figures:
            return "not measured"
        return "goal met" if holds(self.goal) else "met" if holds(self.must) else "**missed**"


def by_set(rows: list[Row]) -> dict[str, list[Row]]:
    held_out = [row for row in rows if row.case.network != TUNED]
    tuned = where(rows, network=TUNED)
    return {"all": rows, TUNED: tuned, "held out": held_out} if held_out and tuned else {"": rows}


def beyond_cache(datasets: list[Data]) -> list[Row]:
    """Inputs larger than a CPU's last cache, or than three times a GPU's."""
    return [
        row
        for data in datasets
        for row in rows_of([data], "sizes")
        if row.case.bytes
        > data.about["hardware"]["cache_bytes"] * (3 if data.about["device"] == "cuda" else 1)
    ]


def tenfold(datasets: list[Data]) -> list[tuple[Row, Row]]:
    """Each usual size, with the same case at ten times the batch."""
    rows = rows_of(datasets, "sizes")
    return [
        (usual, large)
        for usual in rows
        for large in where(rows, dtype=usual.case.dtype, layout=usual.case.layout)
        if large.case.shape == (10 * usual.case.shape[0], *usual.case.shape[1:])
    ]


def _layers(feature: str, peer: str, ours: str = OURS) -> Measure:
    return lambda datasets: {
        label: mean_speedup(rows, peer, ours)
        for label, rows in by_set(rows_of(datasets, "layers", feature=feature)).items()
    }


def _curves(datasets: list[Data]) -> Figures:
    return {
        name: mean_speedup(rows_of(datasets, "activations", feature=name), TORCH) for name in cases.CURVES
    }


def _worst_case(datasets: list[Data]) -> Figures:
    speedups = [row.speedup(TORCH) for row in rows_of(datasets, "layers", feature="plain")]
    return {"": min(filter(None, speedups), default=None)}


def _bandwidth(ours: str = OURS) -> Measure:
    return lambda datasets: {"": geometric_mean(row.bandwidth_share(ours) for row in beyond_cache(datasets))}


def _step(peer: str, ours: str = OURS) -> Measure:
    def measure(datasets: list[Data]) -> Figures:
        rows = rows_of(datasets, "step")
        batches = {f"batch {row.case.shape[0]}": where(rows, shape=row.case.shape) for row in rows}
        return {label: mean_speedup(batch, peer, ours) for label, batch in batches.items()}

    return measure


def _startup(cache: str) -> Measure:
    labels = {OURS: "fused", cases.UNFUSED: "unfused"}
    return lambda datasets: {
        label: row.value(name, cache)
        for row in rows_of(datasets, "startup")
        for name, label in labels.items()
    }


def _lrn(*betas: float) -> Measure:
    return lambda datasets: {
        f"β = {beta}": mean_speedup(rows_of(datasets, "lrn", beta=beta), TORCH) for beta in betas
    }


def _binary(datasets: list[Data]) -> Figures:
    rows = rows_of(datasets, "binary", network="ResNet-18")
    return {f"ratio {ratio:g}": mean_speedup(rows, name, TORCH) for name, ratio in cases.RATIOS.items()}


def growth(usual: Row, large: Row, key: str) -> float | None:
    return divide(large.value(OURS, key), usual.value(OURS, key))


def _on_each_transport(
    title: str, measure: Callable[[str], Measure], must: float, goal: float, text: Text = times
) -> list[Target]:
    transports = {"MPI": OURS, "NCCL": cases.ON_TORCH}
    return [
        Target(f"{title}, on {label}", measure(name), must, goal, text) for label, name in transports.items()
    ]


_FIRST_STEP = "First step: extra wait with a {} kernel cache"
_BANDWIDTH = "Beyond the cache: share of copy bandwidth"
_BINARY = "Binary ResNet-18 step: time over the float one's"

TARGETS = {
    "cpu": [
        Target("Synchronized, against unsynchronized `nn.BatchNorm`", _layers("plain", TORCH), 1.7, 2),
        Target("Fused ReLU, against `nn.BatchNorm` + in-place ReLU", _layers("relu", TORCH), 2.2, 2.5),
        Target("Fused SiLU and Hardswish, against `nn.BatchNorm` + the activation", _curves, 2),
        Target("Worst single case, plain", _worst_case, 0.9, 1),
        Target("Against FairScale's synchronized layer", _layers("plain", FAIRSCALE), 10, 20),
        Target(_BANDWIDTH, _bandwidth(), 0.8, 0.95, percent),
        Target("ResNet-50 step with `fuse=True`, against local batch norm", _step(TORCH), 1, 1.1),
        Target("Evaluation, against torch's", _layers("eval", TORCH), 1, 1.5),
        Target(_FIRST_STEP.format("cold"), _startup("cold"), 15, 5, duration, ceiling=True),
        Target(_FIRST_STEP.format("warm"), _startup("warm"), 1.5, 0.5, duration, ceiling=True),
        Target("LRN, against torch's", _lrn(0.75), 15),
        Target("LRN at another β, against torch's", _lrn(0.6), 6),
        Target(_BINARY, _binary, 1.05, ceiling=True),
    ],
    "cuda": [
        *_on_each_transport(
            "Against `nn.SyncBatchNorm`", lambda ours: _layers("plain", TORCH_SYNC, ours), 2, 3
        ),
        *_on_each_transport(
            "Fused add + ReLU, against that + add + ReLU",
            lambda ours: _layers("residual", TORCH_SYNC, ours),
            2.5,
            4,
        ),
        *_on_each_transport(_BANDWIDTH, _bandwidth, 0.85, 0.95, percent),
        *_on_each_transport(
            "ResNet-50 step, against `nn.SyncBatchNorm`", lambda ours: _step(TORCH_SYNC, ours), 1.2, 1.5
        ),
        Target("LRN, against torch's", _lrn(0.75, 0.6), 5, 10),
        Target(_BINARY, _binary, 1.1, 1.03, ceiling=True),
    ],
}


def summary(datasets: list[Data]) -> str:
    lines = []
    for target in TARGETS[datasets[0].about["device"]]:
        figures = {label: figure for label, figure in target.measure(datasets).items() if figure is not None}
        measured = ", ".join(f"{target.text(figure)} {label}".strip() for label, figure in figures.items())
        bounds = target.text(target.must), target.text(target.goal)
        lines.append((target.title, measured or MISSING, *bounds, target.verdict(list(figures.values()))))
    return table(("", "measured", "must reach", "goal", "status"), lines)
