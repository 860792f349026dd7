"""MONAI's SupervisedTrainer on MetaTensors, with its evaluator and its checkpoint handler."""

import torch
import torch.distributed as dist
import witness
from monai.data import DataLoader, DistributedSampler, MetaTensor
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, ValidationHandler
from monai.losses import DiceLoss
from monai.networks.nets import UNet


def unet():
    return UNet(3, 1, 1, channels=(4, 8), strides=(2,), num_res_units=1, norm="batch", act="relu")


dist.init_process_group("gloo", init_method="env://")
witness.watch(lambda images: images)
torch.manual_seed(0)
volumes = [MetaTensor(torch.randn(1, 8, 8, 8) + index) for index in range(8)]
data = [{"image": volume, "label": (volume > 3).float()} for volume in volumes]
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
model = torch.nn.parallel.DistributedDataParallel(unet())
handlers = [ValidationHandler(1, SupervisedEvaluator("cpu", loader, model))]
handlers.append(CheckpointSaver("run", {"net": model}, save_final=True, final_filename="final.pt"))
optimizer = torch.optim.Adam(model.parameters())
SupervisedTrainer("cpu", 2, loader, model, optimizer, DiceLoss(sigmoid=True), train_handlers=handlers).run()

if dist.get_rank() == 0:
    plain = unet().eval()
    plain.load_state_dict(torch.load("run/final.pt"))
    output = model.module.eval()(volumes[0][None])
    assert isinstance(output, MetaTensor)
    torch.testing.assert_close(output, plain(volumes[0][None]))
dist.destroy_process_group()
