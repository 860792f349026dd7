"""Trains a small network under DDP, with the statistics of the whole batch on every rank.

    syncnorm launch -n 2 examples/train.py
    syncnorm launch -n 4 examples/train.py --data /usr/share/datasets/fashion-mnist --epochs 2

A signal (SIGUSR1, SIGUSR2, SIGTERM or Ctrl-C) stops all ranks at the same step and saves a checkpoint.
The same command carries on from there, on any number of ranks.
"""

import argparse
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import data
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm.comm import World

REPORT_SECONDS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a Fashion-MNIST folder (default: scikit-learn's digits)")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32, help="images a step, over all ranks")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="default: runs/digits.pt, or runs/FOLDER.pt")
    parser.add_argument("--fresh", action="store_true", help="start again, and replace the checkpoint")
    args = parser.parse_args()
    if args.epochs < 1 or args.batch_size < 1 or not 0 < args.lr < math.inf:
        parser.error("--epochs, --batch-size and --lr must be positive")
    args.checkpoint = args.checkpoint or Path(
        "runs", f"{args.data.resolve().name if args.data else 'digits'}.pt"
    )
    return args


def build_network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    features = [block(1, 16, stride=1), block(16, 32, stride=2), block(32, 64, stride=1)]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, data.CLASSES))


class Trainer:
    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args, self.world = args, world
        self.training, self.held_out = data.load(args.data)
        self.epoch_steps = len(self.training.labels) // args.batch_size
        if not self.epoch_steps:
            raise ValueError(f"--batch-size is larger than the {len(self.training.labels)} training images")
        torch.manual_seed(args.seed)
        self.network = syncnorm.convert(build_network()).to(world.device)
        self.model = nn.parallel.DistributedDataParallel(self.network)
        self.optimizer = torch.optim.SGD(self.model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
        self.step, self.last_step = 0, args.epochs * self.epoch_steps
        # What fixes the order of the batches. The number of ranks does not.
        self.recipe = {
            "images": list(self.training.images.shape),
            "batch_size": args.batch_size,
            "seed": args.seed,
        }

    def say(self, message: str) -> None:
        if self.world.rank == 0:
            print(message, flush=True)

    def add_ranks(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=self.world.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def train_step(self, batch: data.Split) -> float:
        """The summed loss of this rank's images."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.args.lr * (1 + math.cos(math.pi * self.step / self.last_step)) / 2
        images, labels = (part.to(self.world.device) for part in batch)
        loss = nn.functional.cross_entropy(self.model(images), labels, reduction="sum")
        self.optimizer.zero_grad()
        # DDP averages over ranks. This weighs every image the same, even where the shares are uneven.
        (loss * self.world.size / self.args.batch_size).backward()
        self.optimizer.step()
        self.step += 1
        return loss.item()

    def train_epoch(self, signals: list[int]) -> bool:
        """Trains to the end of the epoch. Returns whether a signal, on any rank, asks for a stop."""
        epoch, skip = divmod(self.step, self.epoch_steps)
        shuffle = self.args.seed * 100_003 + epoch
        share = {"rank": self.world.rank, "size": self.world.size}
        total, reported = 0.0, time.monotonic()
        self.model.train()
        batches = data.batches(self.training, self.args.batch_size, seed=shuffle, skip=skip, **share)
        for steps, batch in enumerate(batches, 1):
            # A signal reaches each rank at a different moment, so the ranks decide together.
            loss, stop = self.add_ranks(self.train_step(batch), len(signals))
            if not math.isfinite(loss):
                sys.exit(f"the loss is {loss} at step {self.step}; lower --lr. The checkpoint is unchanged.")
            total += loss / self.args.batch_size
            progress = f"epoch {epoch + 1}/{self.args.epochs}  step {self.step}  loss {total / steps:.4f}"
            if stop:
                return True
            if time.monotonic() > reported + REPORT_SECONDS:
                self.say(progress)
                reported = time.monotonic()
        self.say(f"{progress}  held-out {self.evaluate():.2%}")
        return False

    @torch.no_grad()
    def evaluate(self) -> float:
        self.network.eval()
        images, labels = (part[self.world.rank :: self.world.size] for part in self.held_out)
        guesses = [self.network(chunk.to(self.world.device)).argmax(1).cpu() for chunk in images.split(256)]
        (right,) = self.add_ranks(int((torch.cat(guesses) == labels).sum()))
        return right / len(self.held_out.labels)

    def save(self) -> None:
        if self.world.rank == 0:
            state = {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
            save_atomically(state | {"step": self.step, "recipe": self.recipe}, self.args.checkpoint)

    def resume(self) -> None:
        # Rank 0 wrote the file, and other hosts may not see it.
        path, found = self.args.checkpoint, [None]
        if self.world.rank == 0 and path.exists():
            found = [read_checkpoint(path, self.recipe)]
        dist.broadcast_object_list(found)
        if state := found[0]:
            self.network.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step = state["step"]
            self.say(f"resuming {path} at step {self.step}")


def save_atomically(state: dict[str, Any], path: Path) -> None:
    """At every moment, a power cut included, `path` holds a whole checkpoint: the old or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(path: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    advice = "Give another --checkpoint, or --fresh to replace it."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        saved = state["recipe"]
    except Exception as error:  # torch.load raises half a dozen kinds
        raise ValueError(
            f"{path} is not a checkpoint of this script ({type(error).__name__}). {advice}"
        ) from None
    if saved != recipe:
        raise ValueError(f"{path} was trained with {saved}, not {recipe}. {advice}")
    return state


def main() -> None:
    args = parse_arguments()
    world = syncnorm.init()
    signals: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        trainer = Trainer(args, world)
        if not args.fresh:
            trainer.resume()
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    if trainer.step >= trainer.last_step:
        trainer.say("already trained: raise --epochs to go on, or pass --fresh to start again")
    else:
        trainer.say(f"training on {world.size} x {world.device.type}, {args.batch_size} images a step in all")
    while trainer.step < trainer.last_step:
        stop = trainer.train_epoch(signals)
        trainer.save()
        if stop:
            print(f"stopped at step {trainer.step}; the same command resumes", flush=True)
            return
    trainer.say(f"held-out accuracy {trainer.evaluate():.2%}")


if __name__ == "__main__":
    main()
