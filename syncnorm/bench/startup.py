"""The extra wait in a job's first step, in fresh processes: one on an empty kernel cache, one after it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time

import torch

import syncnorm
from syncnorm.bench import cases, models
from syncnorm.cli.process import python_module

# Without these, the fresh process would take itself for a rank of this job.
_LAUNCHERS = r"OMPI_|PMI|MPI_LOCAL|HYDRA_|SLURM_|TORCHELASTIC_|SYNCNORM_|LOCAL_|RANK$|WORLD_SIZE$"
_CACHES = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def measure(case: cases.Case, name: str, device: torch.device) -> dict[str, float | str]:
    arguments = json.dumps([case.network, case.shape, name != cases.UNFUSED, str(device)])
    environment = {key: value for key, value in os.environ.items() if not re.match(_LAUNCHERS, key)}
    waits: dict[str, float | str] = {}
    with tempfile.TemporaryDirectory() as folder:
        environment |= dict.fromkeys(_CACHES, folder) | {"OMP_NUM_THREADS": "1"}
        for cache in ("cold", "warm"):
            probe = subprocess.run(
                python_module(__name__, arguments), env=environment, capture_output=True, text=True
            )
            if probe.returncode:
                return {"problem": "cannot run: " + probe.stderr.strip().rpartition("\n")[2][:120]}
            waits[cache] = round(float(probe.stdout.split()[-1]), 3)
    return waits


def _extra_wait(network: str, shape: list[int], fuse: bool, device: str) -> float:
    """From importing the layers to the end of their first step, less a later step."""
    model, images = models.build(network, shape[1]).to(device), torch.randn(shape, device=device)

    def finish_step(model: torch.nn.Module) -> float:
        models.training_step(model, images, "float32")()
        if images.is_cuda:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = finish_step(model)  # torch's own first step is slow too, and is not ours
    model = syncnorm.convert(model, fuse=fuse)
    first = finish_step(model)
    return (first - start) - (finish_step(model) - first)


if __name__ == "__main__":
    print(_extra_wait(*json.loads(sys.argv[1])))
