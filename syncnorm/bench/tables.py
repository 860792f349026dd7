"""Figures as text, and text as Markdown tables."""

import sys
from collections.abc import Iterable, Sequence

from rich.filesize import decimal

MISSING = "–"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if abs(rounded) >= 1 else (1e3, "ms") if abs(rounded) >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:.3g} {unit}"


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}×"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.{1 if abs(share) < 0.1 else 0}%}"


def size(count: float | None) -> str:
    return MISSING if count is None else decimal(int(count))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Leaves out the columns in which nothing was measured, and is empty without rows."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in rows]
    kept = [index for index in range(len(header)) if any(row[index] != MISSING for row in cells)]
    lines = [header, ["---"] * len(header), *cells] if cells else []
    return "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def show(markdown: str) -> None:
    from rich.console import Console  # slow to import, and every `syncnorm launch` loads this module
    from rich.markdown import Markdown

    Console(width=None if sys.stdout.isatty() else 170).print(Markdown(markdown))
