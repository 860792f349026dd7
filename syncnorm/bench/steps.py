"""The contenders for a whole training step. As a script, it prints the first step's extra wait."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

import syncnorm
from syncnorm.bench import layers, peers
from syncnorm.bench.request import Case
from syncnorm.bench.timing import Contender, Team, now

_TORCHVISION_NAMES = {"EfficientNet-B0": "efficientnet_b0", "MobileNetV2": "mobilenet_v2"}
_COMPILE_MODES = {"compiled": None, "reduce-overhead": "reduce-overhead"}
# With these variables, a fresh process would take itself for a rank of this job.
_LAUNCHERS = r"OMPI_|PMI|PALS_|MPI_LOCAL|HYDRA_|SLURM_|TORCHELASTIC_|SYNCNORM_|LOCAL_|RANK$|WORLD_SIZE$"


def build(network: str) -> nn.Module:
    if network == "YOLO11n":
        return import_module("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
    name = _TORCHVISION_NAMES.get(network, network.replace("-", ""))
    return import_module("torchvision.models").get_model(name)


class Step:
    """Forward, loss, backward and SGD with momentum. bfloat16 runs under autocast."""

    def __init__(self, model: Any, images: Tensor, half: bool = False, low_memory: bool = False) -> None:
        self._model, self._images, self._half = model, images, half
        self._saving = syncnorm.low_memory if low_memory else nullcontext
        # A rate of zero costs the same, and keeps random data from driving the weights to NaN.
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def forward(self) -> Tensor:
        with self._saving(), torch.autocast(self._images.device.type, torch.bfloat16, enabled=self._half):
            return _loss(self._model(self._images))

    def __call__(self) -> None:
        self.forward().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def _loss(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.float().square().mean()
    return sum(map(_loss, output.values() if isinstance(output, dict) else output))  # of a detector


def contender(team: Team, case: Case, name: str) -> Contender:
    if case.kind == "startup":
        waits = _first_waits(case.network, case.shape, str(team.device))
        return Contender(dict, waits.copy)
    model: Any = peers.prepare(name, build(case.network))
    layout = torch.channels_last if case.layout == "channels-last" else torch.contiguous_format
    model.to(team.device, memory_format=layout)
    if name == "syncnorm, binary":
        syncnorm.binary.convert(model, skip=["conv1", "fc"])
    elif "syncnorm" in name:
        model = syncnorm.convert(model, fuse=True)
    if team.size > 1 and case.kind not in ("memory", "binary", "graphed"):
        model = nn.parallel.DistributedDataParallel(model)
    kind = "eager" if name == "SyncBatchNorm" else case.kind  # it breaks a compiled graph at each layer
    if kind in _COMPILE_MODES:
        model = torch.compile(model, dynamic=False, mode=_COMPILE_MODES[kind])
    images = layers.draw(team, "x", case.shape, "float32", case.layout)
    step = Step(model, images, case.dtype == "bfloat16", name == "syncnorm, low_memory()")
    if kind == "memory":
        return Contender(step, lambda: {"held": _bytes(team, step.forward)[1], "peak": _bytes(team, step)[0]})
    return Contender(_capture(step) if kind == "graphed" else step)


def _capture(step: Step) -> Callable[..., None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda _kept=step: graph.replay()  # the graph uses the step's tensors, which must stay alive


def _bytes(team: Team, run: Callable[[], Any]) -> tuple[int, int]:
    """The most that a call takes from torch's allocator, and what it still holds while its result lives."""
    if team.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _result = torch.cuda.memory_allocated(), run()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = run()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    totals = list(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return max(totals), totals[-1]


def _first_waits(*arguments: str) -> dict[str, float]:
    """In fresh processes: one on an empty kernel cache, and one after it."""
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    env = {key: value for key, value in os.environ.items() if not re.match(_LAUNCHERS, key)}
    with tempfile.TemporaryDirectory() as folder:
        env |= dict.fromkeys(("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), folder)
        return {cache: float(subprocess.check_output(command, env=env)) for cache in ("cold", "warm")}


def _first_wait(network: str, shape: str, device: str) -> float:
    """From importing the layers to the end of their first step, less a later step."""
    torch.set_num_threads(1)
    model, images = build(network).to(device), torch.randn(*map(int, shape.split("x")), device=device)
    Step(model, images)()  # torch's own first step is slow too, and is not ours
    start = now(images.device)
    (step := Step(syncnorm.convert(model, fuse=True), images))()
    first = now(images.device)
    step()
    return round((first - start) - (now(images.device) - first), 3)


if __name__ == "__main__":
    print(_first_wait(*sys.argv[1:]))
