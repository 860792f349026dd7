"""A loop of one's own under Accelerate, with an EMA, a saved state and a pickled model."""

from pathlib import Path

import torch
import witness
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator(cpu=True)
witness.watch(lambda images: images)
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2))
images = torch.randn(8, 3, 8, 8) + torch.arange(8.0).view(8, 1, 1, 1)
wrapped, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(images, batch_size=2)
)
ema = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(wrapped(batch).sin().mean())
    optimizer.step()
    ema.update_parameters(model)
accelerator.save_state("state")
accelerator.wait_for_everyone()
accelerator.load_state("state")

if accelerator.is_main_process:
    torch.save(ema.module, "ema.pt")
    assert b"syncnorm" not in Path("ema.pt").read_bytes()
    torch.testing.assert_close(torch.load("ema.pt", weights_only=False).eval()(images), ema.eval()(images))
