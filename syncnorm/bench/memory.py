"""The contenders for a training step's memory."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.bench import cases, layers, models, reference, timing
from syncnorm.bench.cases import Case
from syncnorm.bench.team import Team
from syncnorm.bench.timing import Contender

_TOLERANCE = 1e-2  # fifty layers amplify float32's rounding
_MOST_LAYERS_CHECKPOINTED = 4


def contender(team: Team, case: Case, name: str) -> Contender:
    """Each rank trains by itself, so that DDP's buckets stay out of the figures."""
    model = _model(team, case)
    images = layers.draw(team, "x", case.shape, "float32", case.layout)
    expected = _outputs(model.eval(), images[:1]).detach()
    context: Callable[[], Any] = nullcontext
    if name.startswith(cases.OURS):
        syncnorm.convert(model, fuse=True)
        context = functools.partial(team.exchanging, team.transport)
    elif name == cases.CHECKPOINTED:
        _checkpoint_blocks(model)
    elif name == cases.INPLACE_ABN:
        _use_inplace_abn(model.cpu()).to(team.device)
    error = reference.error(_outputs(model.eval(), images[:1]).detach(), expected.double())
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0, momentum=0.9)

    def forward() -> Tensor:
        with syncnorm.low_memory() if name == cases.LOW_MEMORY else nullcontext():
            return _outputs(model, images).square().mean()

    def step() -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    with context():
        step()
        _, held = timing.allocations(team, forward)
    return Contender(step, lambda _: error, _TOLERANCE, context, {"held_bytes": held})


def _model(team: Team, case: Case) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if case.network == cases.TUNED:
            model = models.build(case.network, 3)
        elif case.network == "YOLO11n":
            model = import_module("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
        else:
            model = import_module("torchvision.models").get_model(cases.TORCHVISION_NAMES[case.network])
    return model.to(team.device)


def _outputs(model: Callable[[Tensor], Any], images: Tensor) -> Tensor:
    """A detector returns several."""

    def leaves(value: Any) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [value.flatten(1)]
        return [
            leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)
        ]

    return torch.cat([leaf.mean(1, keepdim=True) for leaf in leaves(model(images))], 1)


def _checkpoint_blocks(module: nn.Module) -> None:
    """Checkpoints each outermost block that has only a few batch norms."""
    count = sum(isinstance(each, nn.BatchNorm2d) for each in module.modules())
    if count > _MOST_LAYERS_CHECKPOINTED or isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            _checkpoint_blocks(child)
    elif count and not isinstance(module, nn.BatchNorm2d):
        forward = module.forward
        # DenseNet goes on appending to the list that it has passed.
        module.forward = lambda x: checkpoint(forward, list(x) if type(x) is list else x, use_reentrant=False)


def _use_inplace_abn(model: nn.Module) -> nn.Module:
    """It needs an activation that can be undone, so ReLU gets a slope too small to show in the output."""
    fused = import_module("inplace_abn").InPlaceABN
    for stack in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index in range(len(stack) - 1):
            if type(stack[index]) is nn.BatchNorm2d and type(stack[index + 1]) is nn.ReLU:
                stack[index] = fused(stack[index].num_features, activation_param=1e-4)
                stack[index + 1] = nn.Identity()
    return model
