"""Other libraries' models and trainers, on two ranks."""

import collections
import copy
import pickle
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from tests.conversion.models import (
    assert_in_step,
    assert_same,
    images,
    layer_calls,
    network,
    scramble,
    tensors_in,
    with_twin,
)

PRETRAINED = "resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def _on_two_ranks(world):
    if world.size != 2:
        pytest.skip("slow to import, so only on two ranks")


def pictures(count):
    return images(count, 3, 32, 32)


def assert_round_trip(world, model, fusions, draw=pictures):
    """Trains in step, with this many calls of each kind in a forward, and reverts to what it was."""
    model, twin = with_twin(scramble(model).train(), fuse=True)
    with layer_calls() as calls:
        assert_in_step(world, model, twin, draw=draw, steps=1)
    assert collections.Counter(calls) == fusions
    assert list(map(type, syncnorm.revert(model).modules())) == list(map(type, twin.modules()))


@pytest.fixture(scope="module")
def pretrained():
    import huggingface_hub
    import timm

    outcome = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = huggingface_hub.hf_hub_download(f"timm/{PRETRAINED}", "model.safetensors")
        except OSError as error:
            outcome[1] = repr(error)
    dist.broadcast_object_list(outcome)
    path, problem = outcome
    if problem:
        pytest.skip(f"timm/{PRETRAINED} cannot be downloaded: {problem}")
    return timm.create_model(PRETRAINED, pretrained=True, pretrained_cfg_overlay={"file": path})


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False, True])
def test_fine_tuning_a_pretrained_resnet(world, request, fuse):
    import timm

    pretrained = request.getfixturevalue("pretrained")
    model, twin = with_twin(copy.deepcopy(pretrained).double().train(), fuse=fuse)
    with layer_calls() as calls:
        assert_in_step(
            world,
            model,
            twin,
            draw=pictures,
            loss=lambda y: -y.log_softmax(1)[:, 7].mean(),
            steps=3,
            rate=0.001,
        )
    assert collections.Counter(calls) == ({"relu": 27, "add, relu": 24, "": 9} if fuse else {"": 60})
    assert not torch.allclose(model.conv1.weight.float(), pretrained.conv1.weight)
    fresh = timm.create_model(PRETRAINED).double()
    fresh.load_state_dict(syncnorm.revert(model).state_dict(), strict=True)
    assert list(map(type, model.modules())) == list(map(type, fresh.modules()))
    torch.testing.assert_close(fresh.eval()(x := pictures(2)), twin.eval()(x))


def from_torchvision(name):
    from torchvision.models import get_model

    return get_model(name, num_classes=5)


def from_timm(name):
    import timm

    return timm.create_model(name, num_classes=5)


def from_ultralytics(name):
    with tempfile.TemporaryDirectory() as settings, pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_CONFIG_DIR", settings)
        patch.setattr(torch, "save", torch.save)  # the import replaces it
        from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False)


def from_transformers(name):
    """With the layers of its default configuration, but narrower."""
    from transformers import AutoConfig, AutoModel

    backbone = AutoConfig.for_model(
        "rt_detr_resnet", embedding_size=8, hidden_sizes=[16, 16, 32, 32], out_indices=[2, 3, 4]
    )
    narrow = {"encoder_hidden_dim": 16, "d_model": 16, "decoder_in_channels": [16] * 3, "num_queries": 4}
    return AutoModel.from_config(
        AutoConfig.for_model(name, backbone_config=backbone, freeze_backbone_batch_norms=False, **narrow)
    )


def activations_after_batch_norms(outputs):
    """Counts them in the autograd graph of an unconverted model."""

    def is_(node, pattern):
        return node is not None and re.match(pattern, node.name())

    seen, waiting, count = set(), [y.grad_fn for y in outputs], 0
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (inputs := [each for each, _ in node.next_functions])
            if is_(node, "(Relu|LeakyRelu|Hardtanh|Silu|Gelu|Hardswish|Mish)Backward"):
                terms = inputs[0].next_functions if is_(inputs[0], "AddBackward") else node.next_functions
                count += any(is_(term, "NativeBatchNormBackward") for term, _ in terms)
    return count


@pytest.mark.parametrize(
    ("build", "name", "fusions"),
    [
        (from_torchvision, "resnet50", {"relu": 33, "add, relu": 16, "": 4}),
        (from_torchvision, "densenet121", {"relu": 121}),
        (from_torchvision, "mobilenet_v2", {"relu6": 35, "": 17}),
        (from_torchvision, "mobilenet_v3_large", {"hardswish": 20, "relu": 11, "": 15}),
        (from_torchvision, "efficientnet_b0", {"silu": 33, "": 16}),
        (from_timm, "efficientnet_b0", {"silu": 33, "": 16}),
        (from_ultralytics, "yolo11n", {"silu": 77, "": 4}),
        (from_transformers, "rt_detr", {"relu": 35, "add, relu": 16, "silu": 12, "add, silu": 12, "": 22}),
    ],
)
def test_every_activation_after_a_batch_norm_is_fused(world, build, name, fusions):
    model = scramble(build(name)).train()
    for module in model.modules():
        if type(module).__name__ in ("Dropout", "StochasticDepth"):  # each rank would draw its own
            module.eval()
    model, twin = with_twin(model, fuse=True)
    x, mine = pictures(4), slice(2 * world.rank, 2 * world.rank + 2)
    with layer_calls() as calls:
        actual = [y for y in tensors_in(model(x[mine])) if y.requires_grad]
    expected = [y for y in tensors_in(twin(x)) if y.requires_grad]

    assert collections.Counter(calls) == fusions
    assert sum(map(bool, calls)) == activations_after_batch_norms(expected)
    told = [row.detail if row.status == "fused" else "" for row in syncnorm.describe(model)]
    assert collections.Counter(told) == fusions

    torch.testing.assert_close(actual, [y[mine] for y in expected], rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(*(dict(each.named_buffers()) for each in (model, twin)), rtol=1e-7, atol=1e-7)
    gradients = []
    for each, outputs in (model, actual), (twin, expected):
        sum(y.sin().sum() for y in outputs).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]))
    dist.all_reduce(gradients[0])
    assert torch.dist(*gradients, torch.inf) <= 1e-7 * gradients[1].abs().max()
    assert list(map(type, syncnorm.revert(model).modules())) == list(map(type, twin.modules()))


def test_ultralytics_folds_and_pickles_a_fused_model():
    model, twin = with_twin(scramble(from_ultralytics("yolo11n")).eval(), fuse=True)
    model = pickle.loads(pickle.dumps(model.fuse(verbose=False)))
    with layer_calls() as calls:
        torch.testing.assert_close(model(x := pictures(1))[0], twin(x)[0])
    assert calls == []
    assert b"syncnorm" not in pickle.dumps(syncnorm.revert(model))


def test_torchvisions_frozen_layer_and_checkpointed_densenet(world):
    from torchvision.models import DenseNet
    from torchvision.ops import FrozenBatchNorm2d

    assert syncnorm.describe(syncnorm.convert(FrozenBatchNorm2d(3)))[0].detail == "has fixed statistics"
    model, twin = (DenseNet(4, (2, 2), 8, num_classes=5, memory_efficient=each) for each in (True, False))
    model.double().load_state_dict(scramble(twin).state_dict())
    with layer_calls() as calls:
        assert_in_step(world, syncnorm.convert(model, fuse=True), twin, draw=pictures, steps=1)
    assert calls == ["relu"] * (11 + 4)


@pytest.mark.parametrize(
    "extract",
    [
        lambda model, tools: tools._utils.IntermediateLayerGetter(model, {"bn1": "a", "layer2": "b"}),
        lambda model, tools: tools.feature_extraction.create_feature_extractor(
            model, ["layer1.0.bn2", "relu"]
        ),
    ],
    ids=["by children", "by fx"],
)
def test_feature_extractors_see_values_before_the_relu(extract):
    from torchvision import models
    from torchvision.models import feature_extraction  # noqa: F401

    pair = with_twin(scramble(models.resnet18()), fuse=True)
    actual, expected = (extract(model, models).eval() for model in pair)
    torch.testing.assert_close(actual(x := pictures(1)), expected(x))


def test_timm(world):
    from timm.models import ByobNet, resnet
    from timm.models.byobnet import ByoBlockCfg, ByoModelCfg

    model = resnet.ResNet(resnet.Bottleneck, (2, 1, 1, 1), num_classes=5, channels=(8, 8, 16, 16))
    assert_round_trip(world, model, {"relu": 11, "add, relu": 5, "": 4})
    config = ByoModelCfg(
        blocks=(ByoBlockCfg("bottle", d=1, c=16, s=2, br=0.5),) * 2, stem_chs=8, stem_type="3x3"
    )
    assert_round_trip(world, ByobNet(config, num_classes=5), {"relu": 5, "add, relu": 2, "": 2})


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("through_timms_converter", [False, True])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu", "prelu", None])
def test_timms_layer_keeps_its_activation(world, activation, through_timms_converter, fuse):
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    twin = scramble(BatchNormAct2d(3, act_layer=activation, apply_act=activation is not None))
    layer = copy.deepcopy(twin)
    layer = convert_sync_batchnorm(layer) if through_timms_converter else layer
    before = type(layer)
    with layer_calls() as calls:
        assert_in_step(world, syncnorm.convert(layer, fuse=fuse), twin, steps=1)
    assert calls == [activation if fuse and activation in ("relu", "leaky_relu", "silu") else ""]
    assert_in_step(world, pickle.loads(pickle.dumps(layer)), twin, steps=1)
    assert type(syncnorm.revert(layer)) is before


def test_timms_layer_keeps_its_dropout_and_freezes():
    from timm.layers import BatchNormAct2d, freeze_batch_norm_2d

    layer, twin = with_twin(scramble(BatchNormAct2d(3, drop_layer=nn.Dropout)), fuse=True)
    with syncnorm.local():
        assert assert_same(layer, twin) == [""]
    x = images()
    torch.testing.assert_close(freeze_batch_norm_2d(layer).eval()(x), twin.eval()(x))


def test_hugging_face(world, tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], num_labels=5)
    assert_round_trip(world, ResNetForImageClassification(config), {"relu": 7, "add, relu": 3, "": 1})
    model = syncnorm.convert(scramble(ResNetForImageClassification(config)), fuse=True).eval()
    if world.rank == 0:
        model.save_pretrained(tmp_path)
        loaded = ResNetForImageClassification.from_pretrained(tmp_path, dtype=torch.float64)
        torch.testing.assert_close(loaded(x := pictures(2)).logits, model(pixel_values=x).logits)


@pytest.mark.slow
def test_the_recipe_that_gives_a_third_party_model_a_padding_mask(world):
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    config = Wav2Vec2ConformerConfig(conv_dim=[4] * 7, layerdrop=0, apply_spec_augment=False, **sizes)
    model = syncnorm.convert(Wav2Vec2ConformerModel(config).double().train())
    batch = {}

    def remember_mask(encoder, args, kwargs):
        batch["mask"] = kwargs["attention_mask"].bool()

    model.encoder.register_forward_pre_hook(remember_mask, with_kwargs=True)
    for layer in model.encoder.modules():
        if isinstance(layer, syncnorm.SyncBatchNorm):
            layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | batch), with_kwargs=True)

    layer, inputs, parts = model.encoder.layers[0].conv_module.batch_norm, [], [None] * 2
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    lengths = torch.tensor([[3200], [1000 + 1000 * world.rank]])
    model(images(2, 3200) + world.rank, attention_mask=(torch.arange(3200) < lengths).long())
    assert not batch["mask"].all()
    dist.all_gather_object(parts, inputs[0].transpose(1, 2)[batch["mask"]])
    twin = nn.BatchNorm1d(16).double()
    twin(torch.cat(parts))
    torch.testing.assert_close(dict(layer.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("recipe", ["plugin", "convert"])
def test_lightning(world, recipe, tmp_path):
    import lightning

    from syncnorm.lightning import SyncNorm

    class Trained(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
            self.head = syncnorm.SyncBatchNorm2d(4, activation="relu", dtype=torch.float64)

        def training_step(self, x):
            return self.head(self.net(x)).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    model = Trained()
    twin, x = copy.deepcopy(model), images(3, 4, 3, 4, 4)
    twin.head = nn.BatchNorm2d(4).double()
    optimizer = twin.configure_optimizers()
    for batch in x:
        optimizer.zero_grad()
        twin.head(twin.net(batch)).relu().sin().mean().backward()
        optimizer.step()

    if recipe == "convert":
        syncnorm.convert(model, fuse=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        precision="64-true",
        plugins=[SyncNorm(fuse=True)] if recipe == "plugin" else None,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
        default_root_dir=tmp_path,
    )
    with layer_calls() as calls:
        trainer.fit(
            model,
            torch.utils.data.DataLoader(x.flatten(0, 1), batch_size=2, sampler=range(world.rank, 12, 2)),
        )
    assert calls.count("add, relu") == 6
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert isinstance(model.net[1], syncnorm.SyncBatchNorm) == (recipe == "convert")
    assert model.head.activation == "relu"
