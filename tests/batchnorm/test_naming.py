"""Ranks compare layers by name, so names must differ between layers and not depend on one rank's extras."""

import copy
from collections import OrderedDict

import torch
from torch import nn

import syncnorm

X = torch.ones(2, 4)


def label_when_called(caller, layer):
    labels = []
    with layer.register_forward_pre_hook(lambda *_: labels.append(layer._site.label())):
        caller(X)
    return labels[0]


def block():
    return nn.Sequential(nn.Identity(), nn.Sequential(syncnorm.SyncBatchNorm(4)))


def test_a_layer_takes_its_path_in_the_running_model_whatever_else_holds_it():
    model = block()
    _idle_wrapper = nn.ModuleDict({"student": model, "teacher": copy.deepcopy(model)})
    assert label_when_called(model, model[1][0]).startswith("layer '1.0' (of Sequential, made at")


def test_wrappers_stay_out_of_the_name():
    model = block()
    assert label_when_called(nn.Sequential(OrderedDict(module=model)), model[1][0]).startswith(
        "layer '1.0' (of Sequential, made at"
    )


def test_a_layer_called_from_outside_its_model_takes_its_key():
    model = nn.ModuleDict({name: syncnorm.SyncBatchNorm(4) for name in ("left", "right")})
    for name, layer in model.items():
        assert label_when_called(layer, layer).startswith(f"layer '{name}' (made at test_naming.py:")


def test_layers_of_no_model_differ_by_where_they_were_made():
    layers = syncnorm.SyncBatchNorm(4), syncnorm.SyncBatchNorm(4)
    first, second = (label_when_called(layer, layer) for layer in layers)
    assert first != second
    assert first == label_when_called(twin := copy.deepcopy(layers[0]), twin)


def test_equal_paths_in_two_models_differ():
    models = (
        syncnorm.convert(nn.Sequential(nn.BatchNorm1d(4))),
        syncnorm.convert(nn.Sequential(nn.BatchNorm1d(4))),
    )
    assert len({label_when_called(model, model[0]) for model in models}) == 2
