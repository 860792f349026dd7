"""Judges and prints what `syncnorm doctor` measured."""

from collections.abc import Iterator
from typing import NamedTuple

from typer import secho

from syncnorm.comm.errors import name_ranks, spans
from syncnorm.comm.placement import core_share
from syncnorm.table import format_table

EXCHANGE_DOUBLES = 1025  # a layer of 512 channels
_TOLERANCE = 1e-4  # float32 rounding is near 1e-6 here, and unsynchronized statistics are off by about 1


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
    kernel_failure: str | None
    trials: dict[str, Trial]


def _problems(one: Record, records: list[Record]) -> Iterator[tuple[str, str]]:
    """What would make results wrong or missing, and its fix."""
    if one.kernel_failure:
        fix = 'an NVIDIA GPU needs `pip install "syncnorm[cuda12]"` or [cuda13], as torch.version.cuda says'
        yield f"the kernels do not run: {one.kernel_failure}", fix
    for name, trial in one.trials.items():
        first, fix = records[0].trials[name], "do not train here; try another MPI, or the other --transport"
        if trial.failure:
            fix = "see NCCL_DEBUG=INFO; Slurm's --gpus-per-task can hide NCCL's peers, so use --gpus-per-node"
            yield f"{name} fails: {trial.failure}", fix
        elif not trial.error < _TOLERANCE:
            yield f"over {name}, the results are not those of the whole batch", fix
        elif trial.running_statistics != first.running_statistics and not first.failure:
            yield f"over {name}, the running statistics are not rank 0's", fix


def _warnings(one: Record, records: list[Record]) -> Iterator[tuple[str, str]]:
    """What only makes a job slow, and its fix."""
    neighbours = [other.cores for other in records if other.host == one.host]
    share = core_share(one.cores, neighbours)
    if len(records) == 1:
        yield "nothing to synchronize with", "run `syncnorm doctor` on its own"
    if one.software != records[0].software:
        yield "other software than rank 0's", "use one environment, at the same path on every host"
    if one.driver_gpus and not one.gpu_id:
        yield "a GPU that torch cannot use", "install a CUDA build of torch that the driver supports"
    if one.gpu_id and sum(other.gpu_id == one.gpu_id for other in records) > 1:
        yield "a shared GPU, which is exact but slow", "start one rank per GPU"
    if share < 1:
        yield "less than one core each", "start fewer ranks a host, or allow the job more cores"
    if one.threads > 1 and one.threads > share:
        yield "more threads than cores to run them", "unset OMP_NUM_THREADS and MKL_NUM_THREADS"
    if len(one.cores) <= 2 and one.host_cores >= 4 * len(neighbours):
        yield "bound to one or two cores of many", "use mpirun --bind-to none, or Slurm's --cpus-per-task"
    if min((trial.exchange_seconds for trial in one.trials.values()), default=0) > 1e-3:
        yield "an exchange takes over 1 ms", 'use idle hosts, this network\'s MPI, or process_group="node"'


def show(records: list[Record], transport: str) -> bool:
    """Whether there is no problem."""
    findings: dict[tuple[str, str, str], list[int]] = {}
    for kind, find in ("problem", _problems), ("warning", _warnings):
        for one in records:
            for text, fix in find(one, records):
                findings.setdefault((kind, text, fix), []).append(one.rank)
    problems = sum(kind == "problem" for kind, _, _ in findings)
    rows = [(str(one.rank), one.host, one.device, spans(one.cores), str(one.threads)) for one in records]
    table = format_table([("rank", "host", "device", "cores", "threads"), *rows])
    secho(f"software   {records[0].software}\ntransport  {transport}\n\n{table}\n")
    if not problems and len(records) > 1:
        error = max(trial.error for one in records for trial in one.trials.values())
        secho(
            f"synchronized: {len(records)} ranks with different data are within {error:.0e} of float64 on "
            "the whole batch, forward and backward, and their running statistics are identical"
        )
        times = {
            name: max(one.trials[name].exchange_seconds for one in records) for name in records[0].trials
        }
        for name in times:
            secho(f"exchange over {name}: {times[name] * 1e6:.1f} us for {EXCHANGE_DOUBLES} doubles")
        if len(times) > 1:
            secho(f"faster here: --transport {min(times, key=times.__getitem__)}")
    for (kind, text, fix), ranks in findings.items():
        colour = "red" if kind == "problem" else "yellow"
        secho(f"{kind}: {name_ranks(ranks)}: {text}\n  fix: {fix}", fg=colour)
    secho(f"problems found: {problems}" if problems else "no problems found")
    return not problems
