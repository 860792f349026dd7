"""`profile()` and the spans in `torch.profiler`: a plan that observes its own passes."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from syncnorm import _compat, comm
from syncnorm.batchnorm.checks import Tensors
from syncnorm.batchnorm.member import Exchanges, Member, numbered
from syncnorm.batchnorm.moments import Moments, batch_moments, moments_of
from syncnorm.batchnorm.plan import Plan
from syncnorm.batchnorm.report import Report, Row

_KERNELS = ("prepare_mask", "sum_input", "normalize", "sum_gradient", "propagate")
_SAMPLING = 10  # measuring a gap takes passes of its own, so only one call in this many does


class _Stopwatch:
    """Adds up calls' times. A GPU's come from events, which are read only once they have passed."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def time(self, device: torch.device, call: Callable[..., Any], *arguments: Any) -> Any:
        if device.type != "cuda":
            began = time.perf_counter()
            result = call(*arguments)
            self._seconds += time.perf_counter() - began
            return result
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        result = call(*arguments)
        end.record(stream)
        self._pending.append((start, end))
        while self._pending and self._pending[0][1].query():
            self._collect()
        return result

    def _collect(self) -> None:
        start, end = self._pending.popleft()
        end.synchronize()
        self._seconds += start.elapsed_time(end) / 1000

    def is_running(self) -> bool:
        return bool(self._pending) and not self._pending[-1][1].query()

    def total(self) -> float:
        while self._pending:
            self._collect()
        return self._seconds


class _Record:
    """What one layer has done."""

    def __init__(self) -> None:
        self.calls, self.is_warm = 0, False
        self.kernels, self.waiting = _Stopwatch(), _Stopwatch()
        self._gaps: Any = 0  # the sums of both gaps and the number of samples, on the layer's device

    def note_gaps(self, own: Moments, saved: Tensor, eps: float) -> None:
        mean, variance, count = own
        whole_mean, whole_variance, _ = moments_of(saved, eps)
        spread = whole_variance + eps
        squares = torch.stack(
            [(mean - whole_mean).square() / spread, ((variance - whole_variance) / spread) ** 2]
        )
        sample = torch.cat([squares.mean(1).sqrt(), count.new_ones(1)])
        self._gaps = self._gaps + sample.where(sample.isfinite().all() & (count > 0), 0)

    def row(self, name: str) -> Row:
        *sums, samples = self._gaps.tolist() if isinstance(self._gaps, Tensor) else (0, 0, 0)
        gaps = [total / samples if samples else None for total in sums]
        return Row(name, self.calls, self.kernels.total(), self.waiting.total(), *gaps)


class _Run:
    def __init__(self) -> None:
        self.records: dict[Member, _Record] = {}
        self.paths: dict[str, None] = {}
        self.started = time.perf_counter()
        self.first = self.last = 0.0  # when the first timed pass began, and the last one ended
        self.group: tuple[comm.Group, torch.device] | None = None
        self.wrappers: dict[Any, bool] = {}  # each DDP, and whether it broadcast buffers

    def pause_broadcast(self, ddp: Any) -> None:
        """Ranks would wait for a late one in DDP's broadcast, unseen. Synchronized buffers need none."""
        if ddp is None or ddp in self.wrappers:
            return
        self.wrappers[ddp] = ddp.broadcast_buffers
        owners = [module for module in ddp.modules() if list(module.buffers(recurse=False))]
        if all(hasattr(module, "_member") and module.process_group is None for module in owners):
            ddp.broadcast_buffers = False

    def note_layers(self) -> None:
        """Done during the run too, since the model may be gone by its end."""
        self.paths |= dict.fromkeys(member.path for member in list(numbered.values()) if member.path)

    def fill(self, report: Report) -> None:
        on_its_way = any(record.kernels.is_running() for record in self.records.values())
        report.rows = [record.row(member.name()) for member, record in self.records.items()]
        report.seconds = (time.perf_counter() if on_its_way else self.last) - self.first
        self.note_layers()
        # A copy of a model, such as an average of its weights, has the same paths.
        named = {row.name for row in report.rows}
        report.rows += [_Record().row(path) for path in self.paths if path not in named]

    def compare_ranks(self, report: Report) -> None:
        if self.group is None:
            return
        group, device = self.group
        mine = torch.zeros(group.size, dtype=torch.float64, device="cpu")
        mine[group.rank] = sum(row.waiting_seconds for row in report.rows)
        with contextlib.suppress(comm.JobError):  # the script has ended its job
            waits = group.exchange("syncnorm.profile()", "end", group.size).sum(mine.to(device))
            report.waiting_by_rank = dict(zip(group.members, waits.tolist(), strict=True))


# Not one for each thread, since a GPU's backward runs on a thread of its own.
run: _Run | None = None


@contextlib.contextmanager
def profile() -> Iterator[Report]:
    """Measures what synchronizing costs and changes. Every rank enters it, and gets a report of its own.

    The report is filled in when the block ends. `print(report)` is a short table, `report.rows` has every
    layer, and `report.json()` is all of it as text.
    """
    global run
    enclosing, this, report = run, _Run(), Report()
    run = this
    try:
        yield report
    finally:
        run = enclosing
        for ddp, broadcast in this.wrappers.items():
            ddp.broadcast_buffers = broadcast
        this.fill(report)
    this.compare_ranks(report)


class _TimedKernels:
    def __init__(self, kernels: Any, timed: Callable[..., Any]) -> None:
        self._kernels, self._timed = kernels, timed

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._kernels, name)
        return partial(self._timed, found) if name in _KERNELS else found


class ObservedPlan(Plan):
    """A plan for one call of one layer. Autograd keeps it, so that call's backward is observed too."""

    def __init__(self, plan: Plan, member: Member | None) -> None:
        vars(self).update(vars(plan))
        self._name = "syncnorm" if member is None else f"syncnorm {member.name()}"
        self._plain, self._run = plan, run
        self._record: _Record | None = None
        if run and member and self._may_wait():  # a CUDA graph must not capture events
            if not run.records:
                run.note_layers()
            self._record = run.records.setdefault(member, _Record())
            self.kernels = _TimedKernels(plan.kernels, partial(self._timed, self._record.kernels))  # type: ignore[assignment]

    def forward(
        self,
        exchanges: Exchanges | None,
        tensors: Tensors,
        addresses: list[int],
        writing: bool,
        keep_state: bool,
    ) -> tuple[Tensor, Any, Tensor | None]:
        run, record = self._run, self._record
        if run is not None and record is not None:
            # A first step compiles kernels and connects the ranks, which says nothing about the next.
            record.is_warm = record.calls > 0 or self.made_at < run.started
            record.calls += 1
            if exchanges is not None:
                run.group = run.group or (exchanges.group, self.device)
                run.pause_broadcast(_compat.running_ddp())
        with record_function(self._name):
            y, saved, gates = super().forward(exchanges, tensors, addresses, writing, keep_state)
        if record is not None and exchanges is not None and record.calls % _SAMPLING == 1:
            record.note_gaps(self._own_moments(tensors, addresses), saved, self.settings.eps)
        return y, saved, gates

    def backward(self, *arguments: Any) -> Any:  # type: ignore[override]
        with record_function(f"{self._name} backward"):
            return super().backward(*arguments)

    def _allreduce(self, message: comm.Message) -> Any:
        with record_function("syncnorm allreduce"):
            return self._timed(self._record.waiting if self._record else None, message.allreduce)

    def _timed(self, stopwatch: _Stopwatch | None, call: Callable[..., Any], *arguments: Any) -> Any:
        if not (stopwatch and self._run and self._record and self._record.is_warm):
            return call(*arguments)
        self._run.first = self._run.first or time.perf_counter()
        result = stopwatch.time(self.device, call, *arguments)
        self._run.last = time.perf_counter()
        return result

    def _own_moments(self, tensors: Tensors, addresses: list[int]) -> Moments:
        x, mask = tensors[0].detach(), tensors[4]
        # The kernels refuse a single value, and would make the host wait to count a mask.
        if mask is not None or self.layout.outer * self.layout.inner == 1:
            return batch_moments(x, mask)
        return moments_of(self._plain.forward(None, tensors, addresses, False, True)[1], self.settings.eps)
