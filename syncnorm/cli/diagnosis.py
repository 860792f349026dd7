"""Judges and prints what `syncnorm doctor` measured."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from syncnorm.comm.errors import name_ranks
from syncnorm.comm.placement import core_share

EXCHANGE_DOUBLES = 1025  # a layer of 512 channels
_TOLERANCE = 1e-4  # float32 rounding is near 1e-6 here, and unsynchronized statistics are off by about 1
_SLOW_SECONDS = 1e-3


class Trial(NamedTuple):
    """One transport, tried on one rank."""

    error: float
    running_statistics: list[float]
    exchange_seconds: float
    failure: str | None = None


class Record(NamedTuple):
    rank: int
    host: str
    device: str
    gpu_id: str | None
    driver_gpus: int
    cores: list[int]
    host_cores: int
    threads: int
    software: str
    transport: str
    kernel_failure: str | None
    trials: dict[str, Trial]


class Finding(NamedTuple):
    is_problem: bool  # results would be wrong or missing; otherwise only slow
    text: str
    fix: str


def diagnose(records: list[Record]) -> list[Finding]:
    return [*_problems(records), *_warnings(records)]


def _ranks(records: list[Record], affected: Callable[[Record], object]) -> str:
    ranks = [record.rank for record in records if affected(record)]
    return name_ranks(ranks) if ranks else ""


def _problems(records: list[Record]) -> Iterator[Finding]:
    first = records[0]
    for failure in dict.fromkeys(record.kernel_failure for record in records if record.kernel_failure):
        ranks = name_ranks(record.rank for record in records if record.kernel_failure == failure)
        fix = 'a GPU needs `pip install "syncnorm[cuda12]"` or [cuda13], as torch.version.cuda says'
        yield Finding(True, f"the kernels do not run on {ranks}: {failure}", fix)
    for name in first.trials:
        yield from _transport_problems(name, {record.rank: record.trials[name] for record in records})


def _transport_problems(name: str, trials: dict[int, Trial]) -> Iterator[Finding]:
    fix = "try another MPI, or the other --transport; do not train on this set-up"
    if failed := {rank: trial.failure for rank, trial in trials.items() if trial.failure}:
        fix = "see NCCL_DEBUG=INFO; in Slurm, --gpus-per-task can hide NCCL's peers, so use --gpus-per-node"
        yield Finding(True, f"{name} fails on {name_ranks(failed)}: {failed[min(failed)]}", fix)
    elif wrong := [rank for rank, trial in trials.items() if not trial.error < _TOLERANCE]:
        yield Finding(
            True, f"over {name}, the results on {name_ranks(wrong)} are not those of the whole batch", fix
        )
    elif wrong := [
        rank for rank in trials if trials[rank].running_statistics != trials[0].running_statistics
    ]:
        yield Finding(
            True, f"over {name}, the running statistics on {name_ranks(wrong)} are not rank 0's", fix
        )


def _warnings(records: list[Record]) -> Iterator[Finding]:
    first = records[0]
    neighbours: dict[str, list[list[int]]] = {}
    for record in records:
        neighbours.setdefault(record.host, []).append(record.cores)
    share = {record.rank: core_share(record.cores, neighbours[record.host]) for record in records}
    users = Counter(record.gpu_id for record in records if record.gpu_id)
    checks: list[tuple[Callable[[Record], object], str, str]] = [
        (
            lambda record: record.software != first.software,
            "other software than rank 0's",
            "use one environment, at the same path on every host",
        ),
        (
            lambda record: record.driver_gpus and not record.gpu_id,
            "the driver has a GPU that torch cannot use",
            "install a CUDA build of torch that this driver supports (see nvidia-smi)",
        ),
        (
            lambda record: record.gpu_id and users[record.gpu_id] > 1,
            "a shared GPU, which is exact but slow",
            "start one rank per GPU, as `syncnorm launch` does by default",
        ),
        (
            lambda record: share[record.rank] < 1,
            "less than one core each, so every exchange waits for the scheduler",
            "start fewer ranks a host, or allow the job more cores",
        ),
        (
            lambda record: record.threads > 1 and record.threads > share[record.rank],
            "more threads than cores to run them",
            "unset OMP_NUM_THREADS and MKL_NUM_THREADS, and the cores are divided for you",
        ),
        (
            lambda record: len(record.cores) <= 2 and record.host_cores >= 4 * len(neighbours[record.host]),
            "bound to one or two cores of many",
            "use `syncnorm launch` or `mpirun --bind-to none`; in Slurm, raise --cpus-per-task",
        ),
        (
            lambda record: (
                min((one.exchange_seconds for one in record.trials.values()), default=0) > _SLOW_SECONDS
            ),
            "an exchange takes over 1 ms, and each layer makes two a step",
            'use an MPI built for this network, on idle hosts, or process_group="node"',
        ),
    ]
    for affected, text, fix in checks:
        if ranks := _ranks(records, affected):
            yield Finding(False, f"{ranks}: {text}", fix)
    if len(records) == 1:
        yield Finding(False, "one rank has nothing to synchronize with", "run `syncnorm doctor` on its own")


def show(records: list[Record], findings: list[Finding]) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"software   {records[0].software}\ntransport  {records[0].transport}\n")
    table = Table("rank", "host", "device", "cores", "threads", box=None, pad_edge=False)
    for record in records:
        cores = name_ranks(record.cores).partition(" ")[2]
        table.add_row(str(record.rank), record.host, record.device, cores, str(record.threads))
    console.print(table, "")
    problems = sum(finding.is_problem for finding in findings)
    if not problems and len(records) > 1:
        error = max(trial.error for record in records for trial in record.trials.values())
        console.print(
            f"synchronized: {len(records)} ranks with different data are within {error:.0e} of float64 on "
            "the whole batch, forward and backward, and their running statistics are identical"
        )
        seconds = {
            name: max(one.trials[name].exchange_seconds for one in records) for name in records[0].trials
        }
        for name in seconds:
            console.print(
                f"exchange over {name}: {seconds[name] * 1e6:.1f} us for {EXCHANGE_DOUBLES} doubles"
            )
        if len(seconds) > 1:
            console.print(f"faster here: --transport {min(seconds, key=seconds.__getitem__)}")
    for finding in findings:
        kind, colour = ("problem", "red") if finding.is_problem else ("warning", "yellow")
        console.print(f"{kind}: {finding.text}\n  fix: {finding.fix}", style=colour)
    console.print(f"problems found: {problems}" if problems else "no problems found")
