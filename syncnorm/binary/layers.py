"""Convolution and linear layers that binarize their weights on the way in."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncnorm import _compat, tracing
from syncnorm.binary import state
from syncnorm.binary.quantize import exported_weight, is_plain, quantize, result_dtype
from syncnorm.inputs import is_intercepted

Pair = int | tuple[int, int]


class BinaryLayer(nn.Module):
    """What the binary layers add to torch's.

    A filter is one output channel's weights W, and its binary form is Q = mean|W|·sign(W). Of F filters,
    ⌊(1 − ratio)·F⌋ stay real. Each training forward draws them with probability ∝ ‖W − Q‖₁/‖W‖₁;
    evaluation takes those with the largest such error. Gradients reach W unchanged.
    """

    weight: Tensor
    _offer: Tensor

    def __init__(self, *args: Any, ratio: float) -> None:
        encoded = state.encode_ratio(ratio)
        super().__init__(*args)
        self._reset_draws(encoded, seed=0)

    def _reset_draws(self, ratio: int, seed: int, step: int = 0) -> None:
        self._draws = state.create(ratio, seed, step)
        self._ratio = ratio  # for exporters, which cannot read a tensor's values
        self._follows_rank_0 = True
        self._offer_state()

    def _offer_state(self) -> None:
        """Copies the state to a buffer, which DDP overwrites with rank 0's when it wraps the model."""
        self._offered = state.with_checksum(self._draws.tolist()[: state.SAVED])
        with torch.inference_mode(False):
            offer = torch.tensor(self._offered, device="cpu").to(self.weight.device, non_blocking=True)
        self.register_buffer("_offer", offer, persistent=False)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # DDP's constructor comes through here after its broadcast. A GPU's buffer is read only that once.
        if not torch.compiler.is_compiling() and self._follows_rank_0 and _was_overwritten(self._offer):
            received = self._offer.tolist()
            if received != self._offered and received == state.with_checksum(received[:-1]):
                self._reset_draws(*received[:-1])
            self._follows_rank_0 = False
        return super().named_modules(memo, prefix, remove_duplicate)

    @property
    def ratio(self) -> float:
        """The fraction of filters that are binary."""
        return self._ratio / state.WHOLE

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        self._ratio = state.encode_ratio(ratio)
        self._draws.numpy()[state.RATIO] = self._ratio  # a pending backward must see no new version
        self._offer_state()

    def _mixed_weight(self) -> Tensor:
        """The weights that one forward uses, already in autocast's dtype so that no cast follows."""
        weight = self.weight
        if not is_intercepted(()) and is_plain(weight):
            draw = state.next_draw(self._draws, weight, self.training)
            if draw.kept == len(weight):
                return weight
            return quantize(
                weight, draw, result_dtype(weight), weight.requires_grad and torch.is_grad_enabled()
            )
        if not (tracing.is_exporting() or torch.jit.is_tracing()):
            from syncnorm.binary import operator

            return operator.mixed_weight(weight, self._draws, self.training)
        if self.training and 0 < self._ratio < state.WHOLE:
            raise RuntimeError("a binary layer's random draws cannot be exported; call model.eval() first")
        return exported_weight(weight, state.count_kept(self._ratio, int(weight.shape[0])))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ratio={self.ratio}"

    def get_extra_state(self) -> Tensor:
        return state.save(self._draws)

    def set_extra_state(self, saved: object) -> None:
        self._reset_draws(*state.parse(saved))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A float checkpoint has weights only: the layer keeps its ratio and draws.
        key = prefix + "_extra_state"
        state.parse(state_dict.setdefault(key, self.get_extra_state()), key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # A copy counts its own draws, even where torch.multiprocessing sent it in shared memory.
        super().__setstate__(attributes)
        self._reset_draws(*self._draws.tolist()[: state.SAVED])
        self._follows_rank_0 = False  # an average of the weights also has its buffers overwritten


class BinaryConv2d(BinaryLayer, nn.Conv2d):
    """`torch.nn.Conv2d` with the fraction `ratio` of its filters binary."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: str | Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        ratio: float = 1.0,
    ) -> None:
        geometry = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*geometry, bias, padding_mode, device, dtype, ratio=ratio)

    def forward(self, input: Tensor) -> Tensor:
        return _compat.convolve(self, input, self._mixed_weight(), self.bias)


class BinaryLinear(BinaryLayer, nn.Linear):
    """`torch.nn.Linear` with the fraction `ratio` of its rows binary."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        ratio: float = 1.0,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, ratio=ratio)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self._mixed_weight(), self.bias)


BinaryConv2d.__module__ = BinaryLinear.__module__ = "syncnorm"  # as pickles name them


def _was_overwritten(buffer: Tensor) -> bool:
    return is_plain(buffer) and not buffer.is_inference() and _compat.version(buffer) > 0


def binary_layers(model: nn.Module) -> dict[str, BinaryLayer]:
    """The model's binary layers by name. Having none is an error."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, BinaryLayer)}
    if not layers:
        raise ValueError("the model has no binary layers; call syncnorm.binary.convert(model) first")
    return layers
