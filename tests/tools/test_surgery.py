"""Tools that fold, freeze, count, prune, quantize or average a model, on a converted one and its twin."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils.fusion import fuse_conv_bn_eval

import syncnorm
from tests.conversion.models import assert_same, images, network, scramble, with_twin

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])


def stack(layer):
    return scramble(nn.Sequential(nn.Conv2d(3, 3, 1), layer, nn.ReLU()))


@KINDS
def test_timm_freezes_it(kind):
    from timm.utils import freeze

    models = with_twin(stack(kind(3)))
    for model in models:
        freeze(model, ["1"])
    assert type(models[0][1]) is type(models[1][1]) is not kind
    assert assert_same(*(model.double() for model in models)) == []


def test_timm_freezes_its_own_synchronized_layer_with_its_activation():
    from timm.layers import SyncBatchNormAct

    layer = SyncBatchNormAct(3)
    layer.act, layer.drop = nn.Tanh(), nn.Identity()
    assert_same(*map(timm_freeze, with_twin(stack(layer))))


@KINDS
def test_fvcore_finds_it_and_recomputes_its_statistics(kind):
    from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

    models, batches = with_twin(stack(kind(3))), [images(), images()]
    for model in models:
        assert get_bn_modules(model) == [model[1]]
        update_bn_stats(model, batches, num_iters=2)
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("training", [True, False])
def test_fvcore_counts_the_same_operations(training):
    from fvcore.nn import FlopCountAnalysis

    ours, theirs = (FlopCountAnalysis(model.train(training), images()) for model in with_twin(network()))
    assert ours.by_module() == theirs.by_module()
    assert ours.by_operator()["batch_norm"] > 0


@pytest.mark.parametrize("name", ["BatchNorm2d", "_BatchNorm"])
def test_mmengine_initializes_it_by_its_class_name(name):
    from mmengine.model import initialize
    from timm.layers import BatchNormAct2d

    models = with_twin(scramble(nn.Sequential(nn.BatchNorm2d(3), BatchNormAct2d(3))))
    for model in models:
        initialize(model, {"type": "Constant", "layer": name, "val": 7})
    assert models[0][0].weight[0] == 7
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_opacus_refuses_it_and_fixes_it_after_revert():
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    ours, theirs = with_twin(stack(nn.BatchNorm2d(3)))
    with pytest.raises(NotImplementedError, match="buffers"):
        GradSampleModule(ours)
    assert repr(ModuleValidator.fix(syncnorm.revert(ours))) == repr(ModuleValidator.fix(theirs))


def test_torch_pruning_removes_its_channels():
    import torch_pruning

    models = with_twin(stack(nn.BatchNorm2d(3)).append(nn.Conv2d(3, 2, 1).double()))
    for model in models:
        graph = torch_pruning.DependencyGraph().build_dependency(model, example_inputs=images(2, 3, 2, 2) * 0)
        graph.get_pruning_group(model[0], torch_pruning.prune_conv_out_channels, idxs=[1]).prune()
    assert models[0][1].running_var.shape == (2,)
    assert_same(*models)


@pytest.mark.parametrize("run", [["0", "1"], ["0", "1", "2"]])
def test_fuse_modules_folds_it(run):
    ours, theirs = (
        quantization.fuse_modules(model.eval(), run) for model in with_twin(stack(nn.BatchNorm2d(3)))
    )
    assert repr(ours) == repr(theirs)
    assert assert_same(ours, theirs) == []


@pytest.mark.parametrize(
    ("fuse", "run"), [(quantization.fuse_modules_qat, ["0", "1"]), (quantization.fuse_modules, ["1", "2"])]
)
def test_a_fused_module_that_would_not_synchronize_is_refused(fuse, run):
    with pytest.raises(TypeError, match=r"syncnorm\.revert"):
        fuse(syncnorm.convert(stack(nn.BatchNorm2d(3))), run)


def test_torch_func_drops_its_running_statistics_and_runs_an_ensemble():
    def ensemble(model, x):
        parameters = {name: torch.stack([value, -value]) for name, value in model.named_parameters()}
        return torch.vmap(lambda values: torch.func.functional_call(model, values, x))(parameters)

    assert_same(*map(torch.func.replace_all_batch_norm_modules_, with_twin(network())), ensemble)


def test_timms_average_of_the_weights_and_buffers():
    from timm.utils import ModelEmaV3

    x, averages = images(), []
    for model in with_twin(network()):
        averages.append(ModelEmaV3(model, decay=0.5))
        model(x)
        averages[-1].update(model)
    assert_same(*(average.module for average in averages))


def fold_by_class(model):
    if isinstance(model[1], nn.modules.batchnorm._BatchNorm):
        model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    return model


def timm_freeze(model):
    from timm.layers import freeze_batch_norm_2d

    return freeze_batch_norm_2d(model).double()


def timm_converter(model):
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def fx_folding(model):
    from torch.fx.experimental.optimization import fuse

    return fuse(model)


@pytest.mark.parametrize(
    "tool", [fold_by_class, timm_freeze, timm_converter, fx_folding, nn.SyncBatchNorm.convert_sync_batchnorm]
)
@pytest.mark.parametrize("setting", [("activation", "relu"), ("use_global_stats", False)], ids=str)
@pytest.mark.parametrize("route", ["built", "assigned", "unpickled"])
def test_a_tool_that_replaces_by_class_keeps_a_setting_that_torch_lacks(tool, setting, route):
    layer = syncnorm.SyncBatchNorm2d(3, **({} if route == "assigned" else dict([setting])))
    setattr(layer, *setting)
    model = stack(pickle.loads(pickle.dumps(layer)) if route == "unpickled" else layer)[:2].eval()
    assert isinstance(model[1], syncnorm.SyncBatchNorm2d)
    assert isinstance(model[1], syncnorm.SyncBatchNorm)
    torch.testing.assert_close(tool(copy.deepcopy(model))(x := images()), model(x))
    setattr(layer, setting[0], None)
    assert type(layer) is syncnorm.SyncBatchNorm2d
