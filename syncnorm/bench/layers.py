"""The contenders for one layer: forward and backward on the same tensors, checked against float64."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import syncnorm
from syncnorm.bench import native, peers
from syncnorm.bench.request import Case
from syncnorm.bench.timing import Contender, Team

# Size, α, β and k. An α this large makes a wrong window show in the check.
_LRN = {"lrn": (5, 0.5, 0.75, 2.0), "wide-lrn": (21, 0.5, 0.75, 2.0)}
_ACTIVATIONS = {"relu": "relu", "residual": "relu", "silu": "silu", "hardswish": "hardswish"}
_TORCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_CHECKED_CHANNELS = 4


@functools.lru_cache(maxsize=3)  # the contenders and kinds of one input follow each other
def draw(team: Team, role: str, shape: str, dtype: str, layout: str) -> Tensor:
    """Each rank's values have another mean, so that statistics that are not shared fail the check."""
    values = torch.empty([*map(int, shape.split("x"))], dtype=getattr(torch, dtype), device=team.device)
    values.normal_(0.5 * (team.rank % 3), 1)
    return values if layout == "contiguous" else values.movedim(1, -1).contiguous().movedim(-1, 1)


def contender(team: Team, case: Case, name: str) -> Contender:
    x, dy = draw(team, "x", *case[2:]).detach(), draw(team, "dy", *case[2:])
    if name == "copy":
        return Contender(functools.partial(torch.zeros_like(x).copy_, x))
    layer, forward = _layer(case.kind, name, x)
    leaves, extra = [x.requires_grad_(), *layer.parameters()], None
    if case.kind == "residual":
        leaves.append(extra := draw(team, "residual", *case[2:]).detach().requires_grad_())
    if case.kind == "masked":  # from half to none of each sample is padding
        positions = torch.arange(x[0, 0].numel())
        lengths = torch.linspace(len(positions) / 2, len(positions), len(x))
        extra = (positions < lengths[:, None]).view(x[:, 0].shape).to(x.device)

    def run() -> tuple[Tensor, ...]:
        if case.kind == "eval":
            with torch.no_grad():
                return (forward(x, extra),)
        y = forward(x, extra)
        return y, *torch.autograd.grad(y, leaves, dy)

    timed = native.LRN[name](x, dy, *_LRN[case.kind]) if name in native.LRN else run
    return Contender(timed, lambda: {"error": _error(team, case.kind, name, timed(), x, dy, extra)})


def _layer(kind: str, name: str, x: Tensor) -> tuple[nn.Module, Callable[[Tensor, Any], Tensor]]:
    """Also its forward, a function of the input and of the residual or mask."""
    layer: nn.Module
    ours, activation = "syncnorm" in name, _ACTIVATIONS.get(kind)
    if kind in _LRN:
        layer = (syncnorm.LocalResponseNorm if ours else nn.LocalResponseNorm)(*_LRN[kind])
    elif ours:
        layer = syncnorm.SyncBatchNorm(x.shape[1], activation=activation)
    else:
        layer = peers.prepare(name, _TORCH_NORMS[2 if kind == "masked" else x.dim()](x.shape[1]))
    layer.to(x.device, torch.promote_types(x.dtype, torch.float32)).train(kind != "eval")
    if kind == "masked":
        return layer, lambda x, mask: layer(x, mask=mask) if ours else peers.masked_norm(layer, x, mask)
    if kind == "residual":
        return layer, lambda x, residual: layer(x, residual) if ours else layer(x).add_(residual).relu_()
    if ours or not activation:
        return layer, lambda x, _: layer(x)
    # In place, torch's other activations would copy their input for backward.
    return layer, lambda x, _: getattr(F, activation)(layer(x), inplace=activation == "relu")


def _error(team: Team, kind: str, name: str, outputs: tuple, x: Tensor, dy: Tensor, extra: Any) -> float:
    """The mean error of y or dx against torch's layer in float64: on a few channels, or one sample of LRN."""
    channels = torch.linspace(0, x.shape[1] - 1, _CHECKED_CHANNELS).long()

    def pick(tensor: Tensor) -> Tensor:
        return (tensor[-1:] if kind in _LRN else tensor[:, channels]).detach().cpu().double()

    def join(mine: Tensor) -> Tensor:
        parts = [] if name == "torch" else team.gather(mine)
        return torch.cat([mine, *parts[: team.rank], *parts[team.rank + 1 :]])

    if extra is not None:
        extra = join(extra.cpu() if kind == "masked" else pick(extra))
    whole = join(pick(x)).requires_grad_()
    y = _layer(kind, "torch", whole)[1](whole, extra)
    expected = y.detach(), *torch.autograd.grad(y, whole, join(pick(dy)))
    pairs = zip(map(pick, outputs[:2]), expected, strict=False)
    return max((got - want[: len(got)]).abs().mean().nan_to_num(1e9).item() for got, want in pairs)
