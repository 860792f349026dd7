"""ResNet-18 and ResNet-50 with torchvision's shapes, so that the benchmark does not need it."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

Factory = Callable[..., nn.Module]

# Blocks in each stage, a block's kernel sizes, and how much wider its output is.
_RESNETS = {"ResNet-18": ((2, 2, 2, 2), (3, 3), 1), "ResNet-50": ((3, 4, 6, 3), (1, 3, 1), 4)}
CLASSES = 1000


class Block(nn.Module):
    def __init__(
        self, widths: list[int], kernels: tuple[int, ...], stride: int, norm: Factory, conv: Factory
    ) -> None:
        super().__init__()
        layers = []
        for index, (before, after) in enumerate(pairwise(widths)):
            size, step = kernels[index], stride if index == kernels.index(3) else 1
            convolution = conv(before, after, size, stride=step, padding=size // 2, bias=False)
            layers += [convolution, norm(after), nn.ReLU(inplace=True)]
        self.main = nn.Sequential(*layers[:-1])
        self.shortcut: nn.Module = nn.Identity()
        if widths[0] != widths[-1]:
            projection = conv(widths[0], widths[-1], 1, stride=stride, bias=False)
            self.shortcut = nn.Sequential(projection, norm(widths[-1]))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x)
        y += self.shortcut(x)
        return self.relu(y)


def build(
    network: str, channels: int, norm: Factory = nn.BatchNorm2d, conv: Factory = nn.Conv2d
) -> nn.Module:
    """A network for inputs with `channels` channels. `conv` makes every convolution but the stem's."""
    if network not in _RESNETS:
        return nn.Sequential(conv(channels, channels, 3, padding=1, bias=False))
    depths, kernels, expansion = _RESNETS[network]
    stem = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    layers, width = [stem, norm(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            widths = [width, *[64 << stage] * (len(kernels) - 1), expansion * 64 << stage]
            layers.append(Block(widths, kernels, 2 if stage and not index else 1, norm, conv))
            width = widths[-1]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def training_step(model: nn.Module, images: Tensor, dtype: str) -> Callable[[], None]:
    """Forward, loss, backward and SGD with momentum. Half types run under autocast."""
    # A rate of zero costs the same, and keeps the contenders on equal weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    labels = torch.arange(len(images), device=images.device) % CLASSES

    def step() -> None:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = nn.functional.cross_entropy(model(images).flatten(1), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
