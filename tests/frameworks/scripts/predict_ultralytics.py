"""Loads, runs, validates and exports a checkpoint where syncnorm cannot be imported."""

import sys

sys.modules["syncnorm"] = None

import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402
from ultralytics.data import utils  # noqa: E402

utils.check_font = lambda *_: None  # which would download one
model = YOLO("run/weights/last.pt")
layers = [module for module in model.modules() if type(module) is torch.nn.BatchNorm2d]
assert len(layers) == 81 and all(layer.running_mean.any() for layer in layers[:3])
exported = YOLO(model.export(format="torchscript", imgsz=96), task="detect")
boxes = [each.predict("data/images/3.png", imgsz=96, conf=1e-6)[0].boxes for each in (model, exported)]
assert len(boxes[0]) and boxes[0].data.isfinite().all()
torch.testing.assert_close(boxes[0].conf.max(), boxes[1].conf.max())
assert 0 <= model.val(data="data.yaml", imgsz=96, device="cpu", plots=False, project=".").box.map <= 1
