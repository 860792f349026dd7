"""Each suite's tables."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from syncnorm.bench import cases, targets
from syncnorm.bench.cases import COPIES, EXCHANGES, ON_TORCH, OURS, SILENT, TORCH, TUNED
from syncnorm.bench.results import Data, Row, divide, mean_speedup, rows_of, where
from syncnorm.bench.tables import MISSING, duration, paragraphs, percent, size, table, times

PROJECTED_RANKS = 1024
# Assumed, not measured: seconds for one hop, and bytes a second.
NETWORKS = {"100 Gb/s InfiniBand": (2e-6, 12.5e9), "10 Gb/s Ethernet": (30e-6, 1.25e9)}
_WORST = 8


def _names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.results if name not in COPIES))


def _against(row: Row, name: str) -> str:
    if name in row.problems():
        return row.problems()[name].partition(":")[0]
    speedup = None if name == OURS else row.speedup(name)
    return duration(row.value(name)) + (f" ({times(speedup)})" if speedup else "")


def _by_case(rows: list[Row]) -> str:
    names = _names(rows)
    header = ("case", "input", *names, "share of copy", "syncnorm's peak", "torch's peak")
    lines = (
        (
            row.case.name.replace("all-threads", f"threads={row.threads}"),
            size(row.case.bytes) if row.case.feature in cases.PASSES else MISSING,
            *(_against(row, name) for name in names),
            percent(row.bandwidth_share()),
            *(size(row.value(name, "peak_bytes")) for name in (OURS, TORCH)),
        )
        for row in rows
    )
    return table(header, lines)


def _plain(datasets: list[Data]) -> str:
    return _by_case([row for data in datasets for row in data.rows])


def comparisons(rows: list[Row]) -> dict[str, tuple[str, str]]:
    """The feature and the rival of each column."""
    pairs = dict.fromkeys((row.case.feature, name) for row in rows for name in row.results if name != OURS)
    return {f"{feature} against {name}": (feature, name) for feature, name in pairs}


def _layers(datasets: list[Data]) -> str:
    rows = [row for data in datasets for row in data.rows]
    groups = {f"**{label or 'all'}**": members for label, members in targets.by_set(rows).items()}
    labels: list[Callable[[cases.Case], str]] = [
        lambda case: "" if case.network == TUNED else case.network,
        lambda case: f"{case.dtype}, {case.layout}",
        lambda case: f"batch {case.shape[0]}",
    ]
    for label in labels:
        for row in rows:
            if label(row.case):
                groups.setdefault(label(row.case), []).append(row)
    columns = comparisons(rows)
    means = [
        (
            label,
            len({(row.case.shape, row.case.dtype, row.case.layout) for row in members}),
            *(
                times(mean_speedup(where(members, feature=feature), name))
                for feature, name in columns.values()
            ),
        )
        for label, members in groups.items()
    ]
    rival = cases.TORCH_SYNC if cases.TORCH_SYNC in _names(rows) else TORCH
    ranked = sorted((row for row in rows if row.speedup(rival)), key=lambda row: row.speedup(rival) or 0)
    plain = where(ranked, feature="plain")[:_WORST]
    others = [row for row in ranked if row.case.feature != "plain"][:_WORST]
    return paragraphs(
        table(("geometric mean of speedups", "inputs", *columns), means),
        f"The worst plain cases against {rival}, then the worst of the others:" * bool(plain)
        or "The worst cases:" * bool(others),
        _by_case(plain + others),
        _worst_together(where(ranked, feature="plain"), rival),
    )


def _worst_together(rows: list[Row], rival: str) -> str:
    speedups = [(divide(row.value(rival, "together"), row.value(OURS, "together")), row) for row in rows]
    measured = [(speedup, row.case.name) for speedup, row in speedups if speedup]
    if not measured:
        return ""
    speedup, name = min(measured)
    return f"Counting each turn's slowest rank for both, the worst plain case is {times(speedup)}: {name}."


def _sizes(datasets: list[Data]) -> str:
    growth = [
        (
            f"{usual.case.dtype}, {usual.case.layout}",
            f"{size(usual.case.bytes)} to {size(large.case.bytes)}",
            *(times(targets.growth(usual, large, key)) for key in ("seconds", "peak_bytes")),
            times(divide(large.copy_seconds(), usual.copy_seconds())),
            f"{2 * large.case.bytes / copy / 1e9:.1f} GB/s" if (copy := large.copy_seconds()) else MISSING,
        )
        for usual, large in targets.tenfold(datasets)
    ]
    header = (
        "at ten times the size",
        "input",
        "time",
        "peak memory",
        "a copy's time",
        "copy bandwidth a rank",
    )
    return paragraphs(_plain(datasets), table(header, growth))


def _memory(datasets: list[Data]) -> str:
    def cell(row: Row, name: str, key: str, text: Callable[[float | None], str]) -> str:
        value = row.value(name, key)
        share = None if name == TORCH else divide(value, row.value(TORCH, key))
        return text(value) + (f" ({times(share)})" if share else "")

    columns = {"held_bytes": size, "peak_bytes": size, "seconds": duration}
    lines = (
        (
            row.case.network,
            "x".join(map(str, row.case.shape)),
            name,
            *(cell(row, name, *c) for c in columns.items()),
        )
        for row in rows_of(datasets, "memory")
        for name in row.results
    )
    return table(("network", "images", "contender", "held", "peak", "step"), lines)


def _startup(datasets: list[Data]) -> str:
    lines = (
        (row.case.name, name, *(duration(row.value(name, cache)) for cache in ("cold", "warm")))
        for row in rows_of(datasets, "startup")
        for name in row.results
    )
    return table(("case", "contender", "cold cache", "warm cache"), lines)


def _transports(data: Data) -> dict[str, str]:
    on_torch = "NCCL" if data.about["device"] == "cuda" and not data.about["oversubscribed"] else "Gloo"
    return {OURS: "MPI", ON_TORCH: on_torch} if data.about["transport"] == "mpi" else {OURS: on_torch}


def _scaling(datasets: list[Data]) -> str:
    lines = []
    for mode in ("weak", "strong"):
        measured = [(data, row) for data in datasets for row in where(data.rows, feature=mode)]
        for data, row in measured:
            ranks, (first_data, first) = data.about["ranks"], measured[0]
            for name, transport in _transports(data).items():
                step = row.value(name)
                # Images a second for each rank, against the smallest job's.
                efficiency = divide(
                    divide(row.case.shape[0], step), divide(first.case.shape[0], first.value(name))
                )
                slowdown = row.speedup(name, SILENT)
                lines.append(
                    (
                        f"{mode}, {row.case.network}, {'x'.join(map(str, row.case.shape))} a rank",
                        f"{ranks}{' (oversubscribed)' * data.about['oversubscribed']}",
                        transport,
                        duration(step),
                        MISSING if data is first_data else percent(efficiency),
                        percent(row.speedup(EXCHANGES[name], name)),
                        percent(slowdown and slowdown - 1),
                        duration(row.value(TORCH)),
                    )
                )
    header = (
        "case",
        "ranks",
        "transport",
        "step",
        "efficiency",
        "exchange share",
        "over no exchange",
        "local BN",
    )
    return paragraphs(table(header, lines), _projection(datasets))


def _projection(datasets: list[Data]) -> str:
    fair = [data for data in datasets if data.about["ranks"] > 1 and not data.about["oversubscribed"]]
    if not fair or not (weak := where(fair[-1].rows, feature="weak")):
        return ""
    data, row, lines = fair[-1], weak[0], []
    hops, measured_hops = (math.ceil(math.log2(ranks)) for ranks in (PROJECTED_RANKS, data.about["ranks"]))
    networks = NETWORKS if data.about["hosts"] == 1 else {"as measured": (0.0, math.inf)}
    for name, transport in _transports(data).items():
        alone, work = row.results.get(EXCHANGES[name], {}), row.value(SILENT)
        if "seconds" not in alone or not work:
            continue
        for network, (latency, bandwidth) in networks.items():
            hop = alone["seconds"] / measured_hops + alone["exchanges"] * latency + alone["bytes"] / bandwidth
            each = duration(alone["seconds"] / alone["exchanges"])
            projected = duration(hops * hop), percent(hops * hop / (work + hops * hop))
            lines.append((transport, f"{alone['exchanges']} of {each}", network, *projected))
    assumed = "; ".join(
        f"{duration(hop)} and {rate / 1e9:g} GB/s for {name}" for name, (hop, rate) in NETWORKS.items()
    )
    note = (
        f"**A projection to {PROJECTED_RANKS:,} ranks, not a measurement.** It starts from the weak case on "
        f"{data.about['ranks']} ranks and assumes an allreduce of log₂ P hops, each like a measured one. "
        f"Where the ranks shared a machine, a hop also pays an assumed network: {assumed}. It leaves out "
        "stragglers, congestion, the growth of DDP's own allreduce and, where the measured hop went through "
        "shared memory, the MPI library's own overhead."
    )
    header = ("transport", "measured exchanges a step", "network", "projected time a step", "projected share")
    return paragraphs(note, table(header, lines)) if lines else ""


_TABLES = {
    "layers": _layers,
    "activations": _layers,
    "sizes": _sizes,
    "memory": _memory,
    "startup": _startup,
    "scaling": _scaling,
}


def tables(datasets: list[Data]) -> str:
    """For the data files of one suite."""
    rows = [row for data in datasets for row in data.rows]
    problems = [(name, problem, row) for row in rows for name, problem in row.problems().items()]
    kinds = [(name, problem.partition(":")[0]) for name, problem, _ in problems]
    first = dict(zip(reversed(kinds), reversed(problems), strict=True))
    lines = [
        (kind[0], count, first[kind][2].case.name, first[kind][1]) for kind, count in Counter(kinds).items()
    ]
    return paragraphs(
        _TABLES.get(datasets[0].suite, _plain)(datasets),
        table(("without a time", "cases", "the first of them", "reason"), lines),
    )
