"""The contenders for one layer: forward and backward on the same tensors."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import syncnorm
from syncnorm.bench import cases, peers, reference
from syncnorm.bench.cases import Case, Shape
from syncnorm.bench.team import Team
from syncnorm.bench.timing import Contender

Forward = Callable[[Tensor], Tensor]

_CHECKED_CHANNELS = 8
_SUPPLIED = ("eval", "frozen", "int8")
_ACTIVATIONS = {"relu": "relu", "residual": "relu"} | {curve: curve for curve in cases.CURVES}
_TORCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_SYNCHRONIZED_PEERS: dict[str, Any] = {
    cases.TORCH_SYNC: peers.TorchSyncBatchNorm,
    cases.FAIRSCALE: peers.fairscale_norm,
}
# An α this large makes a wrong window show in the check.
_LRN = {"size": 5, "alpha": 0.5, "k": 2.0}


@functools.lru_cache(maxsize=3)  # the features of one shape follow each other
def draw(team: Team, role: str, shape: Shape, dtype: str, layout: str) -> Tensor:
    """Each rank's values have another mean, so that statistics that are not shared fail the check."""
    last = layout == "channels-last"
    values = torch.empty((shape[0], *shape[2:], shape[1]) if last else shape, device=team.device)
    values.normal_(0.5 * (team.rank % 3), 1)
    if dtype == "int8":
        values.mul_(20).clamp_(-128, 127)
    return (values.movedim(-1, 1) if last else values).to(getattr(torch, dtype))


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    dy: Tensor
    residual: Tensor | None
    mask: Tensor | None

    @classmethod
    def of(cls, team: Team, case: Case) -> "Inputs":
        def drawn(role: str) -> Tensor:
            return draw(team, role, case.shape, case.dtype, case.layout).detach()

        mask = None
        if case.feature == "masked":  # samples are padded from half to none of their last axis
            batch, width = case.shape[0], case.shape[-1]
            lengths = torch.linspace(width / 2, width, batch).view(-1, *[1] * (len(case.shape) - 2))
            mask = (torch.arange(width) < lengths).expand(batch, *case.shape[2:]).contiguous().to(team.device)
        residual = drawn("residual").requires_grad_() if case.feature == "residual" else None
        return cls(drawn("x"), drawn("dy"), residual, mask)


def contender(team: Team, case: Case, name: str) -> Contender:
    inputs = Inputs.of(team, case)
    if name in cases.COPIES:
        return _copy(name, inputs.x)
    ours = name.startswith(cases.OURS)
    x, dy = inputs.x, inputs.dy
    if case.feature == "lrn":
        forward, others = _lrn(case, name), []
        error = functools.partial(_lrn_error, case, inputs)
    else:
        layer = _layer(case, name).to(team.device, torch.promote_types(x.dtype, torch.float32))
        forward = (
            _our_forward(case, name, layer, inputs) if ours else _peer_forward(case, name, layer, inputs)
        )
        others = [layer.weight, layer.bias, *([] if inputs.residual is None else [inputs.residual])]
        total = team.total if ours or name in _SYNCHRONIZED_PEERS else torch.clone
        error = functools.partial(_batch_norm_error, case, inputs, layer, total)
    if name in (cases.COMPILED, cases.TORCH_COMPILED):
        forward = torch.compile(forward, dynamic=False)
    # Converting to a peer's own format is not counted against it.
    if name == cases.ONEDNN:
        x, dy = x.to_mkldnn(), dy.to_mkldnn()
    if name == cases.QUANTIZED:
        x = torch.quantize_per_tensor(x.float(), 1.0, 0, torch.qint8)
    tolerance = reference.TOLERANCES[case.dtype]
    if case.feature in ("eval", "int8"):
        return Contender(lambda: (forward(x),), error, tolerance, torch.no_grad)
    leaves = [x.requires_grad_(), *others]

    def run() -> tuple[Tensor, ...]:
        y = forward(x)
        return y, *torch.autograd.grad(y, leaves, dy)

    transport = "torch" if name == cases.ON_TORCH else team.transport
    return Contender(
        run, error, tolerance, functools.partial(team.exchanging, transport) if ours else nullcontext
    )


def _copy(name: str, x: Tensor) -> Contender:
    source = x.as_strided((x.numel(),), (1,)).view(torch.uint8)
    target = torch.zeros_like(source)
    if name == cases.COPIES[1]:
        return Contender(functools.partial(np.copyto, target.numpy(), source.numpy()))
    return Contender(functools.partial(target.view(x.dtype).copy_, source.view(x.dtype)))


def _layer(case: Case, name: str) -> Any:
    channels = case.shape[1]
    layer: Any
    if name.startswith(cases.OURS):
        layer = syncnorm.SyncBatchNorm(channels, activation=_ACTIVATIONS.get(case.feature))
    else:
        local = _TORCH_NORMS[2 if case.feature == "masked" else len(case.shape)]
        layer = _SYNCHRONIZED_PEERS.get(name, local)(channels)
    ramp = torch.linspace(0.5, 1.5, channels)
    layer.weight.data, layer.bias.data = ramp.clone(), ramp - 1
    layer.running_mean, layer.running_var = 1 - ramp, 2 - ramp
    return layer.train(case.feature not in _SUPPLIED)


def _our_forward(case: Case, name: str, layer: Any, inputs: Inputs) -> Forward:
    residual, mask = inputs.residual, inputs.mask
    if name != cases.FUNCTION:
        return layer if residual is None and mask is None else lambda x: layer(x, residual, mask)
    function, activation = syncnorm.functional.batch_norm, layer.activation
    state = layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.training
    return lambda x: function(x, *state, activation=activation, residual=residual, mask=mask)


def _peer_forward(case: Case, name: str, layer: Any, inputs: Inputs) -> Forward:
    if name == cases.QUANTIZED:
        state = layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.eps
        return lambda x: torch.ops.quantized.batch_norm2d(x, *state, 1.0, 0)
    residual, mask = inputs.residual, inputs.mask
    if residual is not None:
        return lambda x: layer(x).add_(residual).relu_()
    if mask is not None:
        return lambda x: peers.masked_norm(layer, x, mask)
    if case.feature in cases.CURVES:  # not in place, where torch would copy the input for backward
        curve = getattr(F, case.feature)
        return lambda x: curve(layer(x))
    if case.feature == "int8":
        return lambda x: layer(x.float()).clamp_(-128, 127).round_().to(torch.int8)
    return (lambda x: layer(x).relu_()) if case.feature == "relu" else layer


def _batch_norm_error(
    case: Case, inputs: Inputs, layer: Any, total: reference.Total, outputs: tuple[Tensor, ...]
) -> float:
    """Channels are independent, so a few of them, the first and last included, keep the check cheap."""
    chosen = torch.linspace(0, case.shape[1] - 1, _CHECKED_CHANNELS).long().to(inputs.x.device)

    def pick(tensor: Tensor) -> Tensor:
        dense = tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense()
        return (dense[chosen] if dense.dim() == 1 else dense[:, chosen]).double()

    x, actual = pick(inputs.x), [pick(output) for output in outputs]
    weight, bias, mean, variance = (
        reference.per_channel(pick(values), x)
        for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    )
    expected = reference.batch_norm(
        x,
        pick(inputs.dy),
        weight,
        bias,
        residual=0.0 if inputs.residual is None else pick(inputs.residual),
        valid=x.new_ones(()) if inputs.mask is None else inputs.mask.unsqueeze(1).double(),
        # The contender's own, since a result next to zero may round either way.
        gate=actual[0] > 0 if _ACTIVATIONS.get(case.feature) == "relu" else None,
        curve=getattr(F, case.feature) if case.feature in cases.CURVES else None,
        supplied=(mean, variance) if case.feature in _SUPPLIED else None,
        total=total,
    )
    if case.feature == "int8":
        expected[0] = expected[0].clamp(-128, 127).round()
    return max(map(reference.error, actual, expected))


def _lrn(case: Case, name: str) -> Forward:
    options: dict[str, Any] = {"beta": case.beta, **_LRN}
    if name == cases.FUNCTION:
        return functools.partial(syncnorm.functional.local_response_norm, **options)
    return (syncnorm.LocalResponseNorm if name.startswith(cases.OURS) else nn.LocalResponseNorm)(**options)


def _lrn_error(case: Case, inputs: Inputs, outputs: tuple[Tensor, ...]) -> float:
    """Samples are independent, so the last stands for all."""
    x = inputs.x[-1:].detach().double().requires_grad_()
    options: dict[str, Any] = {"beta": case.beta, **_LRN}
    y = F.local_response_norm(x, **options)
    expected = y.detach(), *torch.autograd.grad(y, x, inputs.dy[-1:].double())
    return max(map(reference.error, [output[-1:].detach() for output in outputs], expected))
