"""Why synchronize: one network trained at one or two images a rank, in three ways.

    syncnorm launch -n 4 examples/why_sync.py /usr/share/datasets/fashion-mnist --plot why_sync.png

All three start from the same weights and see the same batches. Only batch norm's statistics differ.
"""

import argparse
import itertools
from collections.abc import Iterator

import data
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm

Curve = dict[int, float]  # held-out accuracy in percent, by step

STYLES = {
    "local statistics": {"color": "tab:red", "marker": "s"},
    "synchronized": {"color": "tab:blue", "marker": "o"},
    "one big batch": {"color": "black", "linestyle": "--"},
}


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([1, 16, 32, 64]):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, data.CLASSES))


def enlarged(split: data.Split) -> data.Split:
    return split._replace(images=F.interpolate(split.images, size=28))


def endless(split: data.Split, batch: int, seed: int, rank: int, size: int) -> Iterator[data.Split]:
    for epoch in itertools.count(seed):
        yield from data.batches(split, batch, seed=epoch, rank=rank, size=size)


@torch.no_grad()
def accuracy(model: nn.Module, test: data.Split, device: torch.device, rank: int, size: int) -> float:
    model.eval()
    correct = torch.zeros((), device=device)
    for images, labels in zip(*(column[rank::size].split(250) for column in test), strict=True):
        correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum()
    if size > 1:
        dist.all_reduce(correct)
    model.train()
    return 100 * float(correct) / len(test.labels)


def train(
    model: nn.Module,
    splits: tuple[data.Split, data.Split],
    batch: int,
    options: argparse.Namespace,
    rank: int = 0,
    size: int = 1,
) -> Curve:
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    # DDP hands rank 0's running statistics to all ranks, so those are the ones that get evaluated.
    parallel = DistributedDataParallel(model) if size > 1 else model
    batches = itertools.islice(endless(splits[0], batch, options.seed, rank, size), options.steps)
    curve = {}
    for step, (images, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        F.cross_entropy(parallel(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        schedule.step()
        if (options.steps - step) % max(1, options.steps // options.points) == 0:
            curve[step] = accuracy(parallel, splits[1], device, rank, size)
    return curve


def plot(results: dict[int, dict[str, Curve]], ranks: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (images, curves) in zip(panels, results.items(), strict=True):
        for name, curve in curves.items():
            panel.plot(list(curve), list(curve.values()), label=name, markersize=4, **STYLES[name])
        panel.set(title=f"{ranks} ranks, {images} image{'s' * (images > 1)} each", xlabel="step")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("held-out accuracy (%)")
    panels[-1].legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", help="Fashion-MNIST's IDX files (default: 8x8 digits)")
    parser.add_argument("--images", type=int, nargs="+", default=[1, 2], help="images a rank")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--points", type=int, default=10, help="evaluations in each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="the picture to write")
    options = parser.parse_args()

    world = syncnorm.init()
    splits = data.load(options.folder)
    if options.folder is None:  # three strides would leave the digits one value in each channel
        splits = enlarged(splits[0]), enlarged(splits[1])
    results: dict[int, dict[str, Curve]] = {}
    for images in options.images:
        models = {
            "local statistics": network(options.seed),
            "synchronized": syncnorm.convert(network(options.seed), fuse=True),
        }
        results[images] = {
            name: train(model.to(world.device), splits, images * world.size, options, world.rank, world.size)
            for name, model in models.items()
        }
    if world.rank == 0:
        for images, curves in results.items():
            model = network(options.seed).to(world.device)
            curves["one big batch"] = train(model, splits, images * world.size, options)
            for name, curve in curves.items():
                print(f"{world.size} x {images} images, {name}: {curve[options.steps]:.2f}%")
        if options.plot:
            plot(results, world.size, options.plot)


if __name__ == "__main__":
    main()
