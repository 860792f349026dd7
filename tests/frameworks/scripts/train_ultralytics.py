"""Trains YOLO11n for an epoch, stops, and resumes it for another."""

from pathlib import Path

import cv2
import numpy as np
import torch.distributed as dist
import witness
from ultralytics import YOLO, settings
from ultralytics.data import utils
from ultralytics.models.yolo.detect import DetectionTrainer


class CpuRanksTrainer(DetectionTrainer):
    """Ultralytics uses DDP only on GPUs. This lifts that limit, and leaves the training as it is."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.world_size = dist.get_world_size()

    def _setup_ddp(self):
        if not self.args.resume:
            dist.init_process_group("gloo")

    def final_eval(self):
        """With several ranks, it would ask for the current GPU."""


def draw_rectangles():
    random = np.random.default_rng(0)
    for folder in "images", "labels":
        Path("data", folder).mkdir(parents=True)
    for index in range(8):
        image = random.integers(0, 30 * index + 30, (96, 96, 3), dtype=np.uint8)
        x, y = random.integers(8, 48, 2)
        image[y : y + 40, x : x + 40] = 255
        cv2.imwrite(f"data/images/{index}.png", image)
        Path(f"data/labels/{index}.txt").write_text(f"0 {(x + 20) / 96} {(y + 20) / 96} {40 / 96} {40 / 96}")
    Path("data.yaml").write_text(f"path: {Path('data').absolute()}\ntrain: images\nval: images\nnames: [box]")


def stop(trainer):
    trainer.stop = True


settings.update(sync=False)
utils.check_font = lambda *_: None  # which would download one
if dist.get_rank() == 0:
    draw_rectangles()
dist.barrier()
witness.watch(lambda batch: batch["img"])

model = YOLO("yolo11n.yaml")
model.add_callback("on_train_epoch_end", stop)
options = dict(data="data.yaml", imgsz=96, batch=4, nbs=4, device="cpu", amp=False, plots=False)
model.train(trainer=CpuRanksTrainer, epochs=2, project=str(Path.cwd()), name="run", exist_ok=True, **options)
dist.barrier()
resumed = YOLO("run/weights/last.pt")
resumed.train(trainer=CpuRanksTrainer, resume=True)
assert resumed.trainer.start_epoch == 1
