"""Exact running statistics from a pass over data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm.batchnorm.member import functional_member
from syncnorm.batchnorm.modules import Extras, Synchronized
from syncnorm.batchnorm.moments import moments_of
from syncnorm.batchnorm.plan import group_of


class _Pool:
    """A layer's statistics over many batches, merged as in Chan, Golub and LeVeque (1979)."""

    def __init__(self, layer: Synchronized, running_mean: Tensor) -> None:
        self.layer = layer
        self.mean = torch.zeros_like(running_mean, dtype=torch.float64)
        self.squares = torch.zeros_like(self.mean)
        self.count = self.mean.new_zeros(())
        self.batches = 0

    def add(self, saved: Tensor) -> None:
        mean, variance, count = moments_of(saved, self.layer.eps)
        step, share = mean - self.mean, count / (self.count + count).clamp(min=1)
        self.squares += variance * count + step * step * self.count * share
        self.mean += step * share
        self.count += count
        self.batches += 1

    def results(self) -> list[tuple[Any, Tensor]]:
        """Each buffer with its new value. A layer that met no data keeps what it has."""
        layer = self.layer
        if self.count < 2:
            return []
        variance = self.squares / (self.count - int(Extras(*layer._extras).unbiased_running_var))
        pairs: list[tuple[Any, Tensor]] = [(layer.running_mean, self.mean), (layer.running_var, variance)]
        if not all(value.to(buffer.dtype).isfinite().all() for buffer, value in pairs):
            raise ValueError(
                f"the statistics of {layer._member.label()} are not finite; no buffer was changed"
            )
        if layer.num_batches_tracked is not None:
            pairs.append((layer.num_batches_tracked, torch.tensor(self.batches)))
        return pairs


@torch.no_grad()
def recompute_stats(model: nn.Module, batches: Iterable[Any]) -> None:
    """Sets the running statistics to the mean and variance of each layer's input over all ranks' batches.

    Every rank calls this with its own batches, and ranks may have different numbers of them. A batch is
    the model's input, a tuple or list that starts with it, or a mapping of keyword arguments. Its tensors
    are moved to the model's device. The model runs in evaluation mode, except that syncnorm's layers use
    synchronized batch statistics. Layers with `use_global_stats=True` are left alone.
    """
    layers = [module for module in model.modules() if isinstance(module, Synchronized)]
    if not layers:
        raise ValueError("the model has no syncnorm layers: call syncnorm.convert(model) first")
    layers = [layer for layer in layers if not Extras(*layer._extras).use_global_stats]
    pools = [_Pool(layer, layer.running_mean) for layer in layers if layer.running_mean is not None]
    if not pools:
        return
    device = pools[0].mean.device
    with _collecting(model, layers):
        for batch, idle in _in_step(batches, device):
            for layer in layers:
                layer._member.collected, layer._member.idle = [], idle
            _run(model, batch, device)
            for pool in pools:
                for saved in pool.layer._member.collected or ():
                    pool.add(saved)
    for buffer, value in [pair for pool in pools for pair in pool.results()]:
        buffer.copy_(value)


@contextmanager
def _collecting(model: nn.Module, layers: list[Synchronized]) -> Iterator[None]:
    with ExitStack() as restore:
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in layers:
            layer.training = True
            restore.callback(setattr, layer._member, "collected", None)
            restore.callback(setattr, layer._member, "idle", False)
        yield


def _in_step(batches: Iterable[Any], device: torch.device) -> Iterator[tuple[Any, bool]]:
    """This rank's batches, then its last one again, marked idle, for as long as another rank has more."""
    remaining, end = iter(batches), object()
    group, last = group_of(functional_member(None)), end
    exchange = None if group is None else group.exchange("recompute_stats", "next batch", 2)
    while True:
        batch = next(remaining, end)
        last = last if batch is end else batch
        votes = torch.tensor([batch is not end, last is end], dtype=torch.float64, device=device)
        if exchange is not None:
            votes = exchange.sum(votes)
        busy, without_any = votes.tolist()
        if without_any:
            raise ValueError("recompute_stats needs at least one batch on every rank")
        if not busy:
            return
        yield last, batch is end


def _run(model: nn.Module, batch: Any, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, tuple | list) else batch))
