"""The contenders for a whole training step."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import syncnorm
from syncnorm import comm
from syncnorm._compat import convolve
from syncnorm.bench import cases, layers, models, peers, reference
from syncnorm.bench.cases import Case
from syncnorm.bench.team import Team
from syncnorm.bench.timing import Contender

_TOLERANCE = 1e-2  # fifty layers amplify float32's rounding
_FACTORIES: dict[str, dict[str, Any]] = {
    cases.TORCH_SYNC: {"norm": peers.TorchSyncBatchNorm},
    cases.FAIRSCALE: {"norm": peers.fairscale_norm},
    cases.BREVITAS: {"conv": peers.brevitas_convolution},
}


@functools.lru_cache(maxsize=1)
def _weights(network: str, channels: int) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the same on every rank
        return [parameter.detach() for parameter in models.build(network, channels).parameters()]


def _model(team: Team, case: Case, **factories: Any) -> nn.Module:
    model = models.build(case.network, case.shape[1], **factories)
    for parameter, weight in zip(model.parameters(), _weights(case.network, case.shape[1]), strict=True):
        parameter.detach().copy_(weight)
    layout = torch.channels_last if case.layout == "channels-last" else torch.contiguous_format
    return model.to(team.device, memory_format=layout)  # type: ignore[call-overload]


def contender(team: Team, case: Case, name: str) -> Contender:
    on_torch = name in (cases.ON_TORCH, cases.EXCHANGES[cases.ON_TORCH]) or case.feature == "graph"
    transport = "torch" if on_torch else team.transport
    images = layers.draw(team, "x", case.shape, "float32", case.layout)
    if name in cases.EXCHANGES.values():
        return _exchanges_alone(team, case, images, transport)
    factories, ratio, shared = _FACTORIES.get(name, {}), None, False
    context: Callable[[], Any] = nullcontext
    ours = name.startswith(cases.OURS)
    if case.feature == "binary":
        ratio = None if name == cases.TORCH else cases.RATIOS.get(name, 1.0)
        if ours and ratio is not None:
            factories = {"conv": functools.partial(syncnorm.BinaryConv2d, ratio=ratio)}
    if name == cases.TORCH_WAITING:
        message = comm.connect(transport).exchange("the benchmark", "wait", 1).open(team.device)
        factories = {"norm": functools.partial(peers.WaitingBatchNorm, message.allreduce)}
    model = trained = _model(team, case, **factories)
    if case.feature != "binary":
        shared = name not in (cases.TORCH, cases.TORCH_WAITING, cases.SILENT)
        if ours:
            model = trained = syncnorm.convert(model, fuse=name != cases.UNFUSED)
            context = functools.partial(team.exchanging, transport) if shared else syncnorm.local
        if team.size > 1:
            trained = nn.parallel.DistributedDataParallel(model)
    if name == cases.COMPILED:
        trained = torch.compile(model, dynamic=False)  # type: ignore[assignment]

    def error(_: None) -> float:
        # Draws are random in training, so binary layers are checked in evaluation.
        drawing = [layer for layer in model.modules() if hasattr(layer, "ratio")]
        for layer in drawing:
            layer.eval()
        # cuDNN would round to TensorFloat-32.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
            sample, expected = _expected(team, case, shared, ratio)
            found = reference.error(model(sample), expected)
        model.train()
        return found

    step = models.training_step(trained, images, case.dtype)
    if case.feature == "graph":
        with context():
            step = _Replay(step)
    return Contender(step, error, _TOLERANCE, context)


class _Replay:
    """A step captured as a CUDA graph, which leaves the host nothing to do."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step  # keeps the graph's tensors alive
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            step()
        with torch.cuda.graph(self._graph, stream=stream):
            step()

    def __call__(self) -> None:
        self._graph.replay()


class _ReferenceNorm(nn.BatchNorm2d):
    def __init__(self, total: reference.Total, channels: int) -> None:
        super().__init__(channels)
        self.total = total

    def forward(self, input: Tensor) -> Tensor:
        return reference.standardize(input, self.total)  # the scale is still 1, and the shift 0


class _ReferenceConvolution(nn.Conv2d):
    def __init__(self, ratio: float, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fraction = ratio

    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input, reference.binarize(self.weight, self.fraction), None)


@functools.lru_cache(maxsize=4)
def _expected(team: Team, case: Case, shared: bool, ratio: float | None) -> tuple[Tensor, Tensor]:
    """A small batch, and the float64 network's output for it."""
    sample = layers.draw(team, "sample", (2, case.shape[1], 64, 64), "float32", case.layout)
    norm = functools.partial(_ReferenceNorm, team.total if shared else torch.clone)
    conv = nn.Conv2d if ratio is None else functools.partial(_ReferenceConvolution, ratio)
    return sample, _model(team, case, norm=norm, conv=conv).double()(sample.double())


def _exchanges_alone(team: Team, case: Case, images: Tensor, transport: str) -> Contender:
    """The allreduces that one step makes, back to back with no work between them."""
    model = syncnorm.convert(_model(team, case))
    with team.exchanging(transport):
        models.training_step(model, images, case.dtype)()
    members = [layer._member for layer in model.modules() if isinstance(layer, syncnorm.SyncBatchNorm)]
    widths = [width for member in members for exchanges in member.met.values() for _, width in exchanges.made]
    group = comm.connect(transport)
    messages = [group.exchange("the benchmark", "exchange", width).open(team.device) for width in widths]

    def run() -> None:
        for message in messages:
            message.allreduce()

    return Contender(run, facts={"exchanges": len(widths), "bytes": 8 * sum(widths)})
