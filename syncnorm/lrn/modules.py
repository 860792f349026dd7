"""The layer and its function."""

from typing import Literal, NoReturn

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from syncnorm.lrn.checks import settings_of
from syncnorm.lrn.function import normalize

Mode = Literal["across", "within"]
Window = Literal["torch", "caffe"]


def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    mode: Mode = "across",
    window: Window = "torch",
) -> Tensor:
    """`torch.nn.functional.local_response_norm`, fused. See `LocalResponseNorm` for the arguments."""
    if has_torch_function_unary(input):
        return handle_torch_function(
            local_response_norm, (input,), input, size, alpha, beta, k, mode=mode, window=window
        )
    if not isinstance(input, Tensor):
        raise TypeError(f"the input must be a tensor, not {type(input).__name__}")
    return normalize(input, settings_of(size, alpha, beta, k, mode, window))


class LocalResponseNorm(nn.LocalResponseNorm):
    """y = x / (k + alpha·mean(x²))^beta, with the mean over a zero-padded window around each element.

    The input is (N, C, ...). The output has its shape, dtype and layout.

    Args:
        size: The window's length.
        alpha: Not negative.
        beta: The exponent.
        k: Positive.
        mode: "across" takes `size` channels. "within" takes `size` places along each spatial axis of
            one channel, as Caffe's WITHIN_CHANNEL does.
        window: Where an even window lies. At size 4, "torch" is c−2 … c+1, and "caffe" is c−1 … c+2,
            as in Caffe, ONNX and cuDNN.
    """

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        mode: Mode = "across",
        window: Window = "torch",
    ) -> None:
        settings_of(size, alpha, beta, k, mode, window)
        super().__init__(size, alpha, beta, k)
        self.mode, self.window = mode, window

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(
            input, self.size, self.alpha, self.beta, self.k, mode=self.mode, window=self.window
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "TorchScript cannot compile syncnorm's LocalResponseNorm: use torch.jit.trace or torch.export."
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}, window={self.window!r}"


LocalResponseNorm.__module__ = "syncnorm"  # as pickles name it
