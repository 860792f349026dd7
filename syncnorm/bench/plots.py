"""One plot each for the layers, the sizes and the scaling."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from syncnorm.bench import cases, report
from syncnorm.bench.cases import OURS, TORCH, TUNED
from syncnorm.bench.results import Data, mean_speedup, rows_of, where
from syncnorm.bench.tables import times

_COLOURS = ("#1f6fb2", "#e08a1e", "#3d9963", "#9467bd")
_GREY = "#555555"


def _layers(axes: Axes, datasets: list[Data]) -> str:
    rows, about = rows_of(datasets, "layers"), datasets[0].about
    gpu = about["device"] == "cuda"
    rival, peer = (cases.TORCH_SYNC, "nn.SyncBatchNorm") if gpu else (TORCH, "unsynchronized nn.BatchNorm")
    fused = {"residual": "with fused add + ReLU"} if gpu else {"relu": "with fused ReLU"}
    groups = {"All shapes": rows}
    for row in rows:
        network = f"{TUNED} (tuned on)" if row.case.network == TUNED else row.case.network
        label = f"batch {row.case.shape[0]}, {row.case.dtype}, {row.case.layout}" if gpu else network
        groups.setdefault(label, []).append(row)
    for index, (feature, label) in enumerate(({"plain": "syncnorm"} | fused).items()):
        means = [mean_speedup(where(members, feature=feature), rival) for members in groups.values()]
        places = np.arange(len(groups)) + 0.4 * index - 0.2
        bars = axes.barh(places, [mean or 0 for mean in means], 0.38, color=_COLOURS[index], label=label)
        axes.bar_label(bars, [times(mean) for mean in means], padding=3, fontsize=8)
    axes.axvline(1, color=_GREY, linestyle="--", linewidth=1, label="PyTorch")
    axes.set_yticks(range(len(groups)), groups)
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("speedup of forward + backward (geometric mean; higher is better)")
    return f"Synchronized on {about['ranks']} rank{'s' * (about['ranks'] > 1)}, against {peer}"


def _sizes(axes: Axes, datasets: list[Data]) -> str:
    for colour, (dtype, layout) in zip(_COLOURS, cases.VARIANTS, strict=True):
        rows = sorted(rows_of(datasets, "sizes", dtype=dtype, layout=layout), key=lambda row: row.case.bytes)
        for name, style, label in (OURS, "o-", f"{dtype}, {layout}"), (TORCH, "x:", None):
            points = [
                (row.case.bytes / 1e6, 100 * share) for row in rows if (share := row.bandwidth_share(name))
            ]
            if points:
                axes.plot(*zip(*points, strict=True), style, color=colour, label=label, markersize=4)
    axes.plot([], [], "x:", color=_GREY, label="torch, unsynchronized")
    axes.axhline(100, color=_GREY, linewidth=1)
    axes.set(xscale="log", xlabel="input, MB a rank", ylabel="% of copy bandwidth", ylim=(0, None))
    return "Forward + backward, counted as 8 passes over memory"


def _scaling(axes: Axes, datasets: list[Data]) -> str:
    for colour, name in zip(_COLOURS, (OURS, cases.ON_TORCH, TORCH), strict=False):
        for mode, style in ("weak", "o-"), ("strong", "s--"):
            points = [
                (data.about["ranks"], data.about["ranks"] * row.case.shape[0] / seconds)
                for data in datasets
                for row in where(data.rows, feature=mode)
                if (seconds := row.value(name))
            ]
            label = f"{'local BN' if name == TORCH else name}, {mode}"
            if points:
                axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xticks(
        [data.about["ranks"] for data in datasets],
        [str(data.about["ranks"]) + "\noversubscribed" * data.about["oversubscribed"] for data in datasets],
    )
    axes.set(xlabel="ranks", ylabel="images a second", ylim=(0, None))
    return "Training steps under DDP"


_PLOTS: dict[str, Callable[[Axes, list[Data]], str]] = {
    "layers": _layers,
    "sizes": _sizes,
    "scaling": _scaling,
}


def draw(folder: Path, datasets: list[Data]) -> None:
    for suite, plot in _PLOTS.items():
        if chosen := report.of_suite(datasets, suite):
            figure = Figure(figsize=(8, 5.2), layout="constrained")
            axes = figure.subplots()
            figure.suptitle(plot(axes, chosen), fontweight="bold")
            axes.set_title(report.machine(chosen[0]), color=_GREY, fontsize=9, loc="right")
            axes.spines[["top", "right"]].set_visible(False)
            figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
            figure.savefig(folder / f"{suite}.png", dpi=120, metadata={"Software": None})
