"""What goes wrong between ranks, and the wording that its messages share."""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

UNEVEN_BATCHES = (
    "The usual cause is that the ranks have different numbers of batches. Give every rank the same number "
    "(DistributedSampler does), or train inside DDP's join(throw_on_early_termination=True)."
)
RUN_ALONE = "To run a model on one rank alone, call model.eval() or use `with syncnorm.local():`."


class JobError(RuntimeError):
    """The ranks cannot reach each other."""


class DivergenceError(JobError):
    """The ranks met in different layers or phases."""


def spans(numbers: Iterable[int]) -> str:
    """As in "0-2, 5"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank {spans(ranks)}" if len(ranks) == 1 else f"ranks {spans(ranks)}"


def list_places(places: Mapping[int, str]) -> str:
    """One indented line for each place, with the ranks that are there."""
    ranks_at: dict[str, list[int]] = {}
    for rank, place in sorted(places.items()):
        ranks_at.setdefault(place, []).append(rank)
    return "\n".join(f"  {name_ranks(ranks)}: {place}" for place, ranks in ranks_at.items())


def explain_divergence(places: Mapping[int, str]) -> str:
    return (
        f"The ranks have diverged, and their statistics were not mixed:\n{list_places(places)}\n"
        "Every rank must run the same synchronized layers in the same order, forward and backward. Look for "
        f"a branch on the data or the rank, a skipped backward, or different numbers of batches. {RUN_ALONE}"
    )
