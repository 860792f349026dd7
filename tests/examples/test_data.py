import gzip
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from examples import data

IMAGES = struct.pack(">4I", 0x803, 2, 1, 2) + bytes([0, 51, 102, 255])
LABELS = struct.pack(">2I", 0x801, 2) + bytes([9, 0])


def write(folder, ending="-ubyte", pack=bytes, dash="-", images=IMAGES, labels=LABELS):
    for split in ("train", "t10k"):
        (folder / f"{split}-images{dash}idx3{ending}").write_bytes(pack(images))
        (folder / f"{split}-labels{dash}idx1{ending}").write_bytes(pack(labels))
    return folder


@pytest.mark.parametrize("form", [{}, {"ending": "-ubyte.gz", "pack": gzip.compress}, {"dash": "."}])
def test_idx_files_load_gzipped_or_not(tmp_path, form):
    for images, labels in data.load(write(tmp_path, **form)):
        torch.testing.assert_close(images, torch.tensor([0, 0.2, 0.4, 1]).view(2, 1, 1, 2))
        assert labels.tolist() == [9, 0]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"images": IMAGES[:-1]}, "not a whole IDX file"),
        ({"images": b""}, "damaged"),
        ({"ending": "-ubyte.gz", "pack": lambda content: gzip.compress(content)[:-9]}, "damaged"),
        ({"labels": LABELS[:-1] + b"\x0a"}, "label 10"),
        ({"labels": struct.pack(">2I", 0x801, 1) + b"\0"}, "2 train images and 1 labels"),
        ({"ending": ".png"}, "holds neither"),
    ],
)
def test_bad_files_name_their_fault(tmp_path, form, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        data.load(write(tmp_path, **form))


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 3))
def test_batches_are_the_same_on_any_number_of_ranks(batch_size, size, skip):
    split = data.Split(torch.zeros(40, 1), torch.arange(40))
    whole = [sorted(batch.labels.tolist()) for batch in data.batches(split, batch_size, seed=1)]
    ranks = [data.batches(split, batch_size, seed=1, rank=rank, size=size, skip=skip) for rank in range(size)]
    shared = [
        sorted(torch.cat([share.labels for share in step]).tolist()) for step in zip(*ranks, strict=True)
    ]
    assert shared == whole[skip:] and len(whole) == 40 // batch_size
