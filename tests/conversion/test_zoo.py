"""Whole families of published architectures, fused, against themselves unconverted."""

import pytest
import torch

import syncnorm
from tests.conversion.models import layer_calls, scramble, tensors_in, with_twin

pytestmark = pytest.mark.slow

TORCHVISION = [
    *("resnet50", "densenet121", "googlenet", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"),
    *("mnasnet0_5", "shufflenet_v2_x0_5", "regnet_y_400mf", "lraspp_mobilenet_v3_large"),
]
TIMM = [
    *("resnet26d", "seresnet18", "resnest14d", "res2net50_48w_2s", "regnetx_002", "repvgg_a0", "dla46_c"),
    *("hrnet_w18_small", "cs3darknet_s", "ghostnet_050", "mobilenetv4_conv_small", "ese_vovnet19b_slim"),
    *("densenet121", "dpn48b", "skresnet18", "test_byobnet", "test_efficientnet", "mobilevit_xxs"),
]


def check(model, x, name):
    model, twin = with_twin(scramble(model), fuse=True)
    for training in False, True:
        outputs = []
        with torch.no_grad(), layer_calls() as calls:
            for each in model, twin:
                torch.manual_seed(0)
                outputs.append(tensors_in(each.train(training)(x.double())))
        torch.testing.assert_close(*outputs, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6)
    assert sum(map(bool, calls)) == sum(row.status == "fused" for row in syncnorm.describe(model))
    print(f"{name}: {sum(map(bool, calls))} of {len(calls)} calls fused")
    assert list(map(type, syncnorm.revert(model).modules())) == list(map(type, twin.modules()))
    return calls


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    from torchvision.models import get_model

    options = {"googlenet": {"init_weights": False}, TORCHVISION[-1]: {"weights_backbone": None}}.get(
        name, {}
    )
    assert check(get_model(name, **options), torch.randn(2, 3, 64, 64), name)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    import timm

    assert check(timm.create_model(name), torch.randn(2, 3, 64, 64), name)


@pytest.mark.parametrize("name", ["resnet", "regnet", "mobilenet_v2", "mobilevit", "efficientnet"])
def test_hugging_face(name):
    from transformers import AutoConfig, AutoModel

    options = (
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
        if name == "efficientnet"
        else {}
    )
    assert check(
        AutoModel.from_config(AutoConfig.for_model(name, **options)), torch.randn(2, 3, 64, 64), name
    )
