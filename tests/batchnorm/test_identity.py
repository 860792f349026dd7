"""Ranks that are in different layers of equal width fail, even in their first step."""

import pytest

from tests.support.jobs import run_job

PROGRAM = """if True:
    import torch, syncnorm
    from torch import nn
    rank = syncnorm.init().rank
    model = nn.ModuleDict({side: nn.Sequential(%s(4)) for side in ("left", "right")})
    %s
    layer = model["right" if rank else "left"]
    try:
        layer(torch.randn(2, 4))
    finally:
        print(f"batches: {layer[0].num_batches_tracked}")
"""


@pytest.mark.parametrize(
    "parts",
    [
        ("nn.BatchNorm1d", "syncnorm.convert(model)"),
        ("syncnorm.SyncBatchNorm1d", "torch.optim.SGD(model.parameters())"),
    ],
    ids=["converted", "built by hand"],
)
def test_ranks_that_differ_from_their_first_call(parts):
    job = run_job(2, "-c", PROGRAM % parts)
    assert job.returncode != 0
    assert "rank 0: the forward of layer 'left.0'" in job.stdout, job.stdout
    assert "rank 1: the forward of layer 'right.0'" in job.stdout
    assert job.stdout.count("batches: 0") == 2
