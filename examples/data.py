"""Images for the examples, and each rank's share of them.

The default set is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
A folder holds Fashion-MNIST (Xiao, Rasul and Vollgraf) or MNIST as four IDX files, gzipped or not.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CLASSES = 10


class Split(NamedTuple):
    images: Tensor  # (N, 1, H, W) float32 in [0, 1]
    labels: Tensor  # (N,) int64


def load(folder: str | Path | None = None) -> tuple[Split, Split]:
    """The training and held-out images: the digits, or the IDX files in `folder`."""
    if folder is None:
        return _digits()
    return _idx_split(Path(folder), "train"), _idx_split(Path(folder), "t10k")


def batches(
    split: Split, batch_size: int, *, seed: int, rank: int = 0, size: int = 1, skip: int = 0
) -> Iterator[Split]:
    """This rank's share of each shuffled batch of one epoch, after the first `skip`.

    `batch_size` counts all ranks' images, so the batches are the same on any number of ranks.
    Shares differ by at most one image, and may be empty. A last partial batch is left out.
    """
    order = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(seed))
    for start in range(skip * batch_size, len(order) - batch_size + 1, batch_size):
        mine = order[start : start + batch_size][rank::size]
        yield Split(split.images[mine], split.labels[mine])


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.from_numpy(digits.images).float().div(16).unsqueeze(1)
    labels = torch.from_numpy(digits.target).long()
    held_out = torch.arange(len(labels)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])


def _idx_split(folder: Path, prefix: str) -> Split:
    images = _read_idx(folder, f"{prefix}-images-idx3-ubyte", dimensions=3)
    labels = _read_idx(folder, f"{prefix}-labels-idx1-ubyte", dimensions=1)
    if len(images) != len(labels) or not len(labels):
        raise ValueError(f"{folder} has {len(images)} {prefix} images and {len(labels)} labels")
    if labels.max() >= CLASSES:
        raise ValueError(f"{folder} has the {prefix} label {labels.max()}; labels must be below {CLASSES}")
    return Split(images.float().div_(255).unsqueeze(1), labels.long())


def _read_idx(folder: Path, name: str, dimensions: int) -> Tensor:
    # Archives of these sets also spell the names "train-images.idx3-ubyte".
    paths = [path for path in sorted(folder.glob(name.replace("-idx", "[-.]idx") + "*")) if path.is_file()]
    if not paths:
        raise FileNotFoundError(f"{folder} holds neither {name} nor {name}.gz")
    path = paths[0]
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions))
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes in {dimensions} dimensions")
    return torch.tensor(values.reshape(shape))
