"""Trains a network with local response normalization, synchronized batch norm and binary convolutions.

syncnorm launch -n 2 examples/binary.py
"""

import argparse
import itertools
import math
from pathlib import Path

import data
import torch
from torch import nn

import syncnorm

METHODS = ("float", "binary", "staged")
BATCH_SIZE = 64  # over all ranks


def make_network(method: str) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, syncnorm.SyncBatchNorm2d(outputs, activation="relu"))

    stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
    stem.append(syncnorm.LocalResponseNorm(5, alpha=1.0))
    body = nn.Sequential(block(16, 32), nn.MaxPool2d(2), block(32, 64), block(64, 64))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, data.CLASSES))
    network = nn.Sequential(stem, body, head).to(memory_format=torch.channels_last)
    # The first and last layers hold few weights, and are the usual ones to leave real.
    return network if method == "float" else syncnorm.binary.convert(network, skip=[stem, head])


def train(method: str, images: data.Split, steps: int, seed: int) -> nn.Module:
    world = syncnorm.init()
    torch.manual_seed(seed)
    network = make_network(method).to(world.device)
    parallel = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(parallel.parameters(), lr=5e-3)
    stages = syncnorm.binary.RatioSchedule(network, steps) if method == "staged" else None

    def cosine(step: int) -> float:
        progress = stages.progress(step) if stages else step / steps  # each stage restarts the rate
        return (1 + math.cos(math.pi * progress)) / 2

    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
    epochs = (
        data.batches(images, BATCH_SIZE, seed=seed * steps + epoch, rank=world.rank, size=world.size)
        for epoch in range(steps)
    )
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        scores = parallel(batch.images.to(world.device))
        loss = nn.functional.cross_entropy(scores, batch.labels.to(world.device), reduction="sum")
        optimizer.zero_grad()
        (loss * world.size / BATCH_SIZE).backward()  # DDP averages over ranks, whose shares may differ
        optimizer.step()
        rate.step()
        if stages:
            stages.step()
    return network


@torch.no_grad()
def accuracy(network: nn.Module, held_out: data.Split) -> float:
    device = next(network.eval().parameters()).device
    guesses = [network(images.to(device)).argmax(1).cpu() for images in held_out.images.split(250)]
    return (torch.cat(guesses) == held_out.labels).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of IDX files; scikit-learn's digits by default")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save", type=Path, help="where to write the packed network")
    arguments = parser.parse_args()

    images, held_out = data.load(arguments.data)
    network = train("staged", images, arguments.steps, seed=0)
    if syncnorm.init().rank == 0:
        packed = syncnorm.binary.pack(network)
        restored = syncnorm.binary.unpack(make_network("binary").to(syncnorm.init().device), packed)
        sizes = [sum(value.nbytes for value in state.values()) for state in (network.state_dict(), packed)]
        print(f"trained:  accuracy {accuracy(network, held_out):.4f}, {sizes[0]} bytes")
        print(f"unpacked: accuracy {accuracy(restored, held_out):.4f}, {sizes[1]} bytes")
        if arguments.save:
            torch.save(packed, arguments.save)


if __name__ == "__main__":
    main()
