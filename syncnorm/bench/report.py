"""The benchmark page, made from data files alone."""

import os
from importlib.resources import files
from pathlib import Path

from syncnorm.bench import sections, targets
from syncnorm.bench.results import Data, load_folder
from syncnorm.bench.tables import paragraphs, size, table

_SECTIONS = {
    "layers": (
        "Layers of real networks",
        "The kernels were tuned on ResNet-50's shapes; any other network is held out. `relu` and `residual` "
        "are fused in syncnorm, and followed by in-place operations in torch.",
    ),
    "activations": (
        "Fused SiLU and Hardswish",
        "On the inputs of EfficientNet-B0 and YOLO11n, against torch's layer followed by the activation.",
    ),
    "sizes": ("Sizes and bandwidth", "The plain layer, from tiny inputs to those that no cache holds."),
    "lrn": (
        "Local response normalization",
        "A window of 5 channels, against `torch.nn.LocalResponseNorm`, in the dtypes that it takes.",
    ),
    "step": (
        "Whole training steps",
        "Forward, loss, backward and SGD, under DDP where there are several ranks. syncnorm is "
        "`convert(model, fuse=True)`; torch is local batch norm. bfloat16 is autocast. *Kept in step*, "
        "torch's layer also waits for the other ranks in each direction, and uses nothing that they send.",
    ),
    "memory": (
        "Memory",
        "Training steps without DDP, in float32. syncnorm is `convert(model, fuse=True)`, and torch is the "
        "unconverted model. *Held* is what the forward leaves for backward, and *peak* the most in the whole "
        "step, gradients included; both leave out the weights and the optimizer's state. Checkpointing wraps "
        "each block of up to four batch norms. InPlace-ABN replaces each batch norm that a ReLU follows.",
    ),
    "graphs": (
        "Whole steps as CUDA graphs",
        "The same steps, captured and replayed, so that only the GPU's time counts. syncnorm is on NCCL.",
    ),
    "startup": (
        "The first step",
        "In a fresh process on every rank at once: importing the layers, `convert` and the first step, less "
        "a later step. Each is one sample, and leaves out joining the job.",
    ),
    "scaling": (
        "Scaling",
        "Weak scaling keeps each rank's batch, and strong scaling the whole batch. Efficiency is images a "
        "second for each rank, against the smallest job. The exchange share is the step's allreduces timed "
        "alone. *Over no exchange* compares with the same step under `syncnorm.local()`, so it includes "
        "waiting for slower ranks, and noise. Oversubscribed ranks share cores or GPUs: their times say "
        "nothing about a cluster.",
    ),
    "binary": (
        "Binary weights",
        "A training step without DDP. torch is the float network and syncnorm is ratio 1. The stem and the "
        "classifier stay real.",
    ),
    "threads": ("Threads", "One thread, then all of a rank's cores."),
    "features": (
        "Every feature",
        "Through the module, the function and `torch.compile`. torch has no mask, so it gathers the valid "
        "positions; for int8 it goes through float32, or uses its quantized operator.",
    ),
    "peers": ("Every peer", "oneDNN gets tensors that are already in its own format."),
}


def find_runs(folder: Path) -> dict[Path, list[Data]]:
    """The data in `folder` and in each folder under it. One folder holds one machine's results."""
    folders = [folder, *sorted(path for path in folder.glob("*") if path.is_dir())]
    runs = {path: datasets for path in folders if (datasets := load_folder(path))}
    if not runs:
        raise ValueError(f"there are no results of syncnorm bench in {folder}")
    for path, datasets in runs.items():
        if len({machine(data) for data in datasets}) > 1:
            raise ValueError(f"{path} mixes results from different hardware; give each a folder of its own")
    return runs


def machine(data: Data) -> str:
    hardware = data.about["hardware"]
    return hardware.get("gpu") or f"{hardware['cpu']}, {hardware['cores']} cores"


def of_suite(datasets: list[Data], suite: str) -> list[Data]:
    return [data for data in datasets if data.suite == suite]


def page(runs: dict[Path, list[Data]], home: Path) -> str:
    """The page, for a file in the folder `home`."""
    on_gpu = any(datasets[0].about["device"] == "cuda" for datasets in runs.values())
    parts = [
        "# Benchmarks",
        "`syncnorm bench-report` makes this page from the data files. See [the method](#method), and "
        "[how to run it](#running-it).",
        "" if on_gpu else "**Every figure here is from a CPU. Speed on a GPU has not been measured.**",
    ]
    for folder, datasets in runs.items():
        parts += [f"## {machine(datasets[0])}", _conditions(datasets), targets.summary(datasets)]
        for suite, (title, introduction) in _SECTIONS.items():
            if chosen := of_suite(datasets, suite):
                plot = folder / f"{suite}.png"
                link = f"![{title}]({Path(os.path.relpath(plot, home)).as_posix()})" if plot.exists() else ""
                parts += [f"### {title}", introduction, link, sections.tables(chosen)]
        parts += ["### The runs", _runs(datasets)]
    return paragraphs(*parts, files(__package__).joinpath("method.md").read_text(encoding="utf-8"))


def _conditions(datasets: list[Data]) -> str:
    about = datasets[0].about
    hardware = about["hardware"]
    alone = about["ranks"] == 1
    return " ".join(
        [
            "One rank, with the exchange forced on."
            if alone
            else f"{about['ranks']} ranks, one thread each.",
            f"{hardware['cpu']} ({hardware['instructions']}), {size(hardware['memory_bytes'])} of memory,",
            f"{size(hardware['cache_bytes'])} of {'GPU L2' if 'gpu' in hardware else 'last-level'} cache.",
            *["**The ranks are oversubscribed.**"] * about["oversubscribed"],
            *["**A quick run: fewer and smaller cases than the targets are set for.**"]
            * (not all(data.about["full"] for data in datasets)),
        ]
    )


def _runs(datasets: list[Data]) -> str:
    def listed(key: str) -> str:
        kinds = (", ".join(f"{name} {value}" for name, value in data.about[key].items()) for data in datasets)
        return "; or ".join(dict.fromkeys(kinds))

    def faulted(data: Data) -> str:
        counts = [result.get("faults") for row in data.rows for result in row.results.values()]
        return f"{sum(map(bool, counts))} of {len(counts)}"

    lines = [
        (
            data.suite,
            *(data.about[key] for key in ("ranks", "date", "seconds")),
            faulted(data),
            f"`{data.about['command']}`",
        )
        for data in datasets
    ]
    return paragraphs(
        table(("suite", "ranks", "date", "seconds", "figures with page faults", "command"), lines),
        f"Versions: {listed('versions')}. Allocator: {listed('allocator') or 'unchanged'}.",
    )
