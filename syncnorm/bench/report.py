"""The data files, with a row for each case, and the tables, page and plot that are made of them."""

import hashlib
import json
import os
import re
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from urllib.parse import quote

from syncnorm.bench.request import SUITES

# A `Case`'s fields, and `results`: each contender's figures. Loading adds what the file says about its run.
Row = dict[str, Any]

OUT_OF_TIME = "the time limit had passed"
PACKAGE = Path(__file__).parents[1]
_FORMAT = 2
_NAME = "{network} {kind} {shape} {dtype} {layout}"
_BASELINES = "torch", "SyncBatchNorm", "FairScale", "oneDNN", "cuDNN", "copy"
_HEADINGS = {"seconds": "time", "rate": "images a second", "cold": "cold cache", "warm": "warm cache"}
_PASSES = {"plain": 8, "masked": 8, "eval": 2, "lrn": 5, "wide-lrn": 5}  # over memory. A copy makes two.
_BEGIN, _END = "<!-- made by syncnorm bench-report -->", "<!-- end of results -->"


def save(path: Path, about: dict, rows: list[Row]) -> None:
    lines, partial = ",\n".join(map(json.dumps, rows)), path.with_suffix(".partial")
    partial.write_text(f'{{"format": {_FORMAT}, "about": {json.dumps(about)}, "rows": [\n{lines}\n]}}\n')
    partial.replace(path)  # the old file stays until the new one is whole


def load(path: Path) -> list[Row]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']}, and this release reads {_FORMAT}")
        return [content["about"] | row for row in content["rows"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a data file of syncnorm bench: {error}") from None


def cuda_path_digest() -> str:
    """Changes with any source that a GPU job's layers run."""
    sources = sorted(path for end in ("py", "cu", "cuh") for path in PACKAGE.rglob(f"*.{end}"))
    kept = [path for path in sources if not {"bench", "cli", "cpu"} & set(path.relative_to(PACKAGE).parts)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, kept))).hexdigest()[:12]


def _figure(row: Row, name: str, key: str) -> float | None:
    result = row["results"].get(name, {})
    if key == "rate" and "seconds" in result:
        return row["ranks"] * int(row["shape"].split("x")[0]) / result["seconds"]
    return result.get(key)


def _text(key: str, value: float) -> str:
    if key in ("held", "peak", "rate"):
        return f"{value:,.1f}" if key == "rate" else f"{value / 1e6:,.1f} MB"
    scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def _cells(rows: list[Row], name: str, key: str) -> dict[str, str]:
    """A contender's figure, then how it compares with each baseline's. Several rows give geometric means."""
    measured = [(row, value) for row in rows if (value := _figure(row, name, key) or 0) > 0]
    cells = {_HEADINGS.get(key, key): _text(key, geometric_mean(v for _, v in measured))} if measured else {}
    for peer in _BASELINES:
        ratios = [theirs / ours for row, ours in measured if (theirs := _figure(row, peer, key))]
        if ratios and key in ("held", "peak"):
            cells[f"{key} / {peer}'s"] = f"{1 / geometric_mean(ratios):.3f}"
        elif ratios and peer == "copy":
            cells["share of copy"] = f"{geometric_mean(ratios) * _PASSES[rows[0]['kind']] / 2:.0%}"
        elif ratios and key == "seconds":
            least = f" ({min(ratios):.2f}×)" * (len(ratios) > 1)
            cells[f"speedup over {peer}"] = f"{geometric_mean(ratios):.2f}×{least}"
    return cells


def table(suite: str, rows: list[Row]) -> str:
    """A line for each label and each contender that is no baseline, then whatever went wrong."""
    groups: dict[str, list[Row]] = {}
    for label in SUITES[suite].get("labels", [_NAME]):
        for row in rows:
            groups.setdefault(label.format(**row), []).append(row)
    lines = []
    for label, members in groups.items():
        names = dict.fromkeys(name for row in members for name in row["results"] if name not in _BASELINES)
        for name in names:
            line = {"case": label + f" ({len(members)} inputs)" * (len(members) > 1), "contender": name}
            for key in SUITES[suite].get("figures", ["seconds"]):
                line |= _cells(members, name, key)
            lines += [line] if len(line) > 2 else []
    header = list(dict.fromkeys(heading for line in lines for heading in line))
    body = [[line.get(heading, "–") for heading in header] for line in lines]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body] if body)
    for (name, problem), count in Counter(each for row in rows for each in problems(row)).items():
        text += f"\n\n{name}, in {count} of {len(rows)} cases: `{problem.replace('`', ' ')}`"
    return text


def problems(row: Row) -> list[tuple[str, str]]:
    return [(name, result["problem"]) for name, result in row["results"].items() if "problem" in result]


def progress(row: Row) -> str:
    times = [(name, _text("seconds", s)) for name in row["results"] if (s := _figure(row, name, "seconds"))]
    return "; ".join([_NAME.format(**row), *map(": ".join, times + problems(row))])


def write_page(folder: Path, page: Path) -> None:
    """Of the results in `folder` and the folders inside it. A page's text outside the two marks stays."""
    parts = [part for place in (folder, *sorted(folder.glob("*/"))) for part in _sections(place, page.parent)]
    if not parts:
        raise ValueError(f"there are no results in {folder}")
    kept = page.exists() and re.fullmatch(f"(.*){_BEGIN}.*{_END}(.*)", page.read_text("utf-8"), re.DOTALL)
    before, after = kept.groups() if kept else ("# Benchmarks\n\n", "\n")
    page.write_text(before + "\n\n".join([_BEGIN, *parts, _END]) + after, "utf-8")


def _sections(folder: Path, page_folder: Path) -> list[str]:
    parts: list[str] = []
    for suite in SUITES:
        paths = [path for path in folder.glob(f"{suite}*.json") if ".filtered" not in path.name]
        if rows := sorted((row for path in paths for row in load(path)), key=lambda row: row["ranks"]):
            versions = ", ".join(map(" ".join, rows[0]["versions"].items()))
            parts = parts or [f"## {rows[0]['hardware']}", f"With {versions}."]
            parts += [f"### {SUITES[suite]['title']}", *dict.fromkeys(map(_origin, rows)), table(suite, rows)]
        if suite == "scaling" and len(paths) > 1 and find_spec("matplotlib"):
            _plot_scaling(rows, plot := folder / "scaling.png")
            parts.append(f"![Scaling]({quote(os.path.relpath(plot, page_folder))})")
    return parts


def _origin(row: Row) -> str:
    text = "Commit {commit}, {date}, in a world of {ranks}.".format(**row)
    stale = row["cuda_path"] and row["cuda_path"] != cuda_path_digest()
    return f"{text} **Older code: the CUDA path has changed since.**" if stale else text


def _plot_scaling(rows: list[Row], path: Path) -> None:
    figure = import_module("matplotlib.figure").Figure(figsize=(9, 4), layout="constrained")
    for kind, axes in zip(("weak", "strong"), figure.subplots(1, 2), strict=True):
        chosen = [row for row in rows if row["kind"] == kind]
        ranks = [row["ranks"] for row in chosen]
        for name in rows[0]["results"]:
            axes.plot(ranks, [_figure(row, name, "rate") for row in chosen], "o-", label=name)
        axes.set(title=f"{kind} scaling", xlabel="ranks", xticks=ranks, ylabel=_HEADINGS["rate"], ylim=0)
    axes.legend(title="{network} on {hardware}".format(**rows[0]))
    figure.savefig(path, dpi=100, metadata={"Software": None})
