"""Compares the layer on this rank with float64 PyTorch on all ranks' data together.

Every rank draws every rank's data from one seed, so the reference needs no communication.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import syncnorm

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# One rounding to a half type, or a few operations in the others.
TOLERANCE = {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7, torch.float32: 2e-6, torch.float64: 1e-13}


def _largest(values):
    return float(values.abs().max()) if values.numel() else 0.0


def assert_matches(actual, expected, name="", scale=None, tolerance=None):
    """Each value is within its dtype's tolerance of float64's; cancellation is judged against `scale`."""
    expected = expected.detach()
    if scale is None:
        scale = _largest(expected)
    exact = TOLERANCE[torch.promote_types(actual.dtype, torch.float32)]
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=tolerance or TOLERANCE[actual.dtype],
        atol=(tolerance or exact) * float(scale)
        + torch.finfo(actual.dtype).smallest_normal * TOLERANCE[actual.dtype],
        msg=lambda message: f"{name}: {message}",
    )


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def contiguous(x):
    return x


@dataclass
class Shard:
    x: torch.Tensor
    dy: torch.Tensor
    residual: torch.Tensor | None = None
    mask: torch.Tensor | None = None

    def kept(self):
        everywhere = torch.ones(self.x.shape[:1] + self.x.shape[2:], dtype=torch.bool)
        return everywhere if self.mask is None else self.mask

    def rows(self, tensor):
        """The kept positions of a tensor shaped like x, as (positions, C)."""
        return tensor.movedim(1, -1)[self.kept()].double()

    def restore(self, rows):
        result = torch.zeros(self.x.movedim(1, -1).shape, dtype=torch.float64)
        result[self.kept()] = rows
        return result.movedim(-1, 1)


def draw(shapes, dtype=torch.float32, *, mean=0.5, std=2.0, residual=False, masked=False):
    shards = []
    for index, shape in enumerate(shapes):
        x = ((torch.randn(shape, dtype=torch.float64) + index / 2) * std + mean).to(dtype)
        shard = Shard(x, torch.randn(shape).to(dtype), torch.randn(shape).to(dtype) if residual else None)
        if masked:
            shard.mask = torch.rand(shape[:1] + shape[2:]) < 0.7
            for padded in x, shard.dy, *([shard.residual] if residual else []):
                padded.movedim(1, -1)[~shard.mask] = torch.nan
        shards.append(shard)
    return shards


def make_layer(channels, dtype=torch.float32, **options):
    """A layer whose parameters and buffers are all different."""
    layer = syncnorm.SyncBatchNorm(channels, dtype=dtype, **options)
    with torch.no_grad():
        for tensor in layer.weight, layer.bias, layer.running_mean:
            if tensor is not None:
                tensor.copy_(torch.randn(channels))
        if layer.running_var is not None:
            layer.running_var.copy_(torch.rand(channels) + 0.5)
    return layer


def activate(layer, values):
    if layer.activation is None:
        return values
    if layer.activation == "leaky_relu":
        return F.leaky_relu(values, layer.negative_slope)
    if layer.activation == "gelu_tanh":
        return F.gelu(values, approximate="tanh")
    return getattr(F, layer.activation)(values)


def _double(tensor):
    return None if tensor is None else tensor.detach().cpu().double().clone()


def expected_results(layer, shards, rank):
    """What `layer`, in its present state, should give on this rank."""
    from_batch = layer.running_mean is None or not (
        not layer.training if layer.use_global_stats is None else layer.use_global_stats
    )
    updating = from_batch and layer.training and layer.running_mean is not None
    if from_batch and not layer.training:
        shards, rank = [shards[rank]], 0
    xs = [shard.rows(shard.x).requires_grad_() for shard in shards]
    whole, mean, var = torch.cat(xs), _double(layer.running_mean), _double(layer.running_var)
    results = {}
    if from_batch and len(whole):
        # Moving the origin changes nothing but spares the reference its own cancellation.
        origin = whole.detach().median(0).values
        standard = F.batch_norm(whole - origin, None, None, training=True, eps=layer.eps)
        if updating:
            factor = 1 / (int(layer.num_batches_tracked) + 1) if layer.momentum is None else layer.momentum
            moved = whole.detach() - origin
            mean = mean.lerp(moved.mean(0) + origin, factor)
            var = var.lerp(moved.var(0, correction=int(layer.unbiased_running_var)), factor)
    else:
        standard = whole if from_batch else (whole - mean) / (var + layer.eps).sqrt()
    channels = whole.shape[1]
    weight = torch.ones(channels).double() if layer.weight is None else _double(layer.weight)
    bias = torch.zeros(channels).double() if layer.bias is None else _double(layer.bias)
    loss = 0
    for index, (shard, part) in enumerate(zip(shards, standard.split([len(x) for x in xs]), strict=True)):
        residual = torch.zeros_like(part) if shard.residual is None else shard.rows(shard.residual)
        leaves = [tensor.clone().requires_grad_() for tensor in (weight, bias, residual)]
        y = activate(layer, part * leaves[0] + leaves[1] + leaves[2])
        loss = loss + (y * shard.rows(shard.dy)).sum()
        if index == rank:
            own, results["y"] = leaves, shard.restore(y.detach())
    dx, results["dweight"], results["dbias"], dresidual = torch.autograd.grad(loss, [xs[rank], *own])
    results |= {"dx": shards[rank].restore(dx), "dresidual": shards[rank].restore(dresidual)}
    results |= {"running_mean": mean, "running_var": var}
    spread = whole.detach().var(0, correction=0) if from_batch and len(whole) else _double(layer.running_var)
    gain = (weight / (layer.eps + (1 if spread is None else spread)) ** 0.5).abs().max()
    sums = 4 * max(1, len(xs[rank])) ** 0.5
    # With few values the gradients cancel to almost nothing, so they are judged by the size of their terms.
    scales = {"dx": 2 * gain, "dweight": sums, "dbias": sums, "y": 1 + _largest(results["y"])}
    return results, scales


def check(layer, shards, device, rank=0, *, arrange=contiguous, arrange_others=None, run=None):
    """Runs this rank's shard forward and backward, checks every result, and returns the output."""
    expected, scales = expected_results(layer, shards, rank)
    layer.to(device).zero_grad()
    shard, arrange_others = shards[rank], arrange_others or arrange
    x = arrange(shard.x.to(device)).detach().requires_grad_()
    residual = (
        None
        if shard.residual is None
        else arrange_others(shard.residual.to(device)).detach().requires_grad_()
    )
    y = (layer if run is None else run)(x, residual, None if shard.mask is None else shard.mask.to(device))
    assert y.dtype == x.dtype
    y.backward(arrange_others(shard.dy.to(device)))
    actual = {"y": y, "dx": x.grad, "running_mean": layer.running_mean, "running_var": layer.running_var}
    for name, leaf in ("dweight", layer.weight), ("dbias", layer.bias), ("dresidual", residual):
        if leaf is not None:
            assert leaf.grad is not None, name
            actual[name] = leaf.grad
    for name, value in actual.items():
        if value is not None:
            assert_matches(value, expected[name], name, scales.get(name))
    return y
