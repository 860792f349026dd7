"""Local response normalization by float64 PyTorch, and the comparison with it."""

import torch
import torch.nn.functional as F

from syncnorm.functional import local_response_norm
from tests.support.reference import assert_matches

# With torch's default α, s stays so near k that a wrong window would hardly show.
STRONG = {"alpha": 0.9, "beta": 0.75, "k": 1.5}


def reference(x, size, alpha=1e-4, beta=0.75, k=1.0, *, mode="across", window="torch"):
    axes = [1] if mode == "across" else list(range(2, x.dim()))
    if window == "caffe":
        return reference(x.flip(axes), size, alpha, beta, k, mode=mode).flip(axes)
    if mode == "across":
        return F.local_response_norm(x.contiguous(), size, alpha, beta, k)
    mean = x * x
    for axis in axes:
        mean = F.pad(mean.movedim(axis, -1), (size // 2, (size - 1) // 2)).unfold(-1, size, 1).mean(-1)
        mean = mean.movedim(-1, axis)
    return x / (k + alpha * mean) ** beta


def results(function, x, dy, *arguments, **options):
    x = x.detach().requires_grad_()
    y = function(x, *arguments, **options)
    return y.detach(), *torch.autograd.grad(y, x, dy)


def expected_results(x, dy, size, **options):
    return results(reference, x.cpu().double(), dy.cpu().double(), size, **options)


def check(x, size, dy=None, function=local_response_norm, **options):
    """Each y is judged on its own, and dx, which is a difference, against the largest of its terms."""
    options = STRONG | options
    dy = torch.randn_like(x) if dy is None else dy
    y, dx = results(function, x, dy, size, **options)
    expected_y, expected_dx = expected_results(x, dy, size, **options)
    name = f"{x.dtype} {tuple(x.shape)} {x.stride()} {size} {options}"
    assert y.dtype == dx.dtype == x.dtype
    assert_matches(y, expected_y, f"y of {name}", scale=0)
    direct = (dy.cpu() * expected_y / x.cpu()).nan_to_num(0)
    assert_matches(dx, expected_dx, f"dx of {name}", scale=max(direct.abs().max(), expected_dx.abs().max()))
    return y, dx
