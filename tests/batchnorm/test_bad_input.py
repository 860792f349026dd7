"""Bad input names its cause and changes nothing."""

import weakref

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm.functional import batch_norm
from tests.support.reference import make_layer

X = torch.ones(2, 4, 3, 3)


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("arguments", "changes", "error", "message"),
    [
        ([torch.ones(2, 5, 3, 3)], {}, ValueError, r"has 5 channels, but weight has shape \(4,\)"),
        ([torch.ones(4)], {}, ValueError, "at least 2D"),
        ([torch.ones(1, 4)], {}, ValueError, "more than 1 value per channel"),
        ([X.double()], {}, TypeError, "weight has dtype torch.float32, but torch.float64 input"),
        ([X.long()], {}, TypeError, "not torch.int64"),
        ([X.to(torch.int8)], {}, TypeError, "int8 input is for inference"),
        ([X.to("meta")], {}, ValueError, "on device meta, but weight is on cpu"),
        ([X.to_sparse()], {}, TypeError, "must be a dense tensor"),
        ([X, X.to_sparse()], {}, TypeError, "must be a dense tensor"),
        ([X, X.numpy()], {}, TypeError, "residual must be a tensor, not ndarray"),
        ([X, None, [True, True]], {}, TypeError, "mask must be a tensor, not list"),
        ([X, X[:1]], {}, ValueError, r"residual has shape \(1, 4, 3, 3\)"),
        ([X, X.half()], {}, TypeError, "residual must have dtype torch.float32"),
        ([X, None, X.bool()], {}, ValueError, r"needs \(2, 3, 3\)"),
        ([X, None, X[:, 0]], {}, TypeError, "mask must have dtype torch.bool"),
        ([X], {"eps": 0}, ValueError, "eps must be positive"),
        ([X], {"eps": float("nan")}, ValueError, "eps must be positive"),
        ([X], {"momentum": float("inf")}, ValueError, "momentum must be finite"),
        ([X], {"running_var": torch.ones(3)}, ValueError, r"running_var has shape \(3,\)"),
        ([X], {"running_mean": torch.ones(1).expand(4)}, ValueError, "its stride is 0"),
        ([X], {"running_mean": None}, ValueError, "both running_mean and running_var"),
        ([X], {"running_mean": torch.ones(4, requires_grad=True)}, ValueError, "requires a gradient"),
        ([X], {"num_batches_tracked": torch.zeros(2)}, ValueError, "num_batches_tracked must hold one"),
        ([X.half()], {"bias": nn.Parameter(torch.ones(4).half())}, TypeError, "but bias has torch.float16"),
    ],
)
def test_bad_call(arguments, changes, error, message):
    layer = make_layer(4)
    layer(X)  # a good call must not vouch for the bad one
    for name, value in changes.items():
        setattr(layer, name, value)
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(error, match=message):
        layer(*arguments)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_freed_storage():
    with pytest.raises(ValueError, match="storage freed"):
        make_layer(4)(freed(X))
    with pytest.raises(ValueError, match="storage freed"):
        batch_norm(X, None, None, freed(torch.ones(4)), training=True)


@pytest.mark.parametrize(("offset", "left"), [(0, 0), (16, 0), (2**24, 0), (16, 16), (0, 1)])
@pytest.mark.parametrize("role", ["input", "weight", "running_var", "residual", "mask"])
def test_a_view_whose_storage_is_freed_after_a_good_call(role, offset, left):
    tensors = {"input": X, "residual": X, "mask": X[:, 0] > 0}
    tensors |= {name: torch.ones(4) for name in ("weight", "running_mean", "running_var")}
    like = tensors[role]
    view = tensors[role] = like.new_empty(offset + like.numel())[offset:].view(like.shape).fill_(1)
    batch_norm(**tensors, training=True)
    view.untyped_storage().resize_(left * view.itemsize)
    with pytest.raises(ValueError, match="storage freed"):
        batch_norm(**tensors, training=True)


@pytest.mark.parametrize(("name", "dimensions"), [("1d", 4), ("2d", 3), ("3d", 4)])
def test_wrong_rank(name, dimensions):
    with pytest.raises(ValueError, match=rf"input \(got {dimensions}D input\)"):
        getattr(syncnorm, f"SyncBatchNorm{name}")(2)(torch.ones([2] * dimensions))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_features": 0}, "at least 1"),
        ({"activation": "ReLU"}, "activation must be"),
        ({"activation": "leaky_relu", "negative_slope": float("nan")}, "must be finite"),
        ({"use_global_stats": True, "track_running_stats": False}, "needs running statistics"),
        ({"process_group": "rack"}, "process_group"),
    ],
)
def test_bad_construction(options, message):
    with pytest.raises(ValueError, match=message):
        syncnorm.SyncBatchNorm(**{"num_features": 4} | options)


def test_evaluation_needs_running_statistics():
    with pytest.raises(ValueError, match="running_mean and running_var are needed"):
        batch_norm(X, None, None)


def test_changing_the_input_before_backward_is_noticed():
    x = X.clone().requires_grad_() * 2
    y = make_layer(4)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_that_read_a_buffer_notices_its_update():
    layer = make_layer(4)
    penalty = (layer.weight * layer.running_var).sum()
    layer(X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_a_bad_setting_is_refused_when_it_is_assigned():
    layer = syncnorm.SyncBatchNorm2d(4, activation="relu")
    for value in "tanh", nn.Tanh():
        with pytest.raises(ValueError, match=r"not '?[tT]anh"):
            layer.activation = value
    assert layer.activation == "relu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64])
def test_a_saved_tensor_that_comes_back_shorter(dtype):
    def unpack(tensor):
        return tensor[:1] if tensor.dtype == dtype else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        y = make_layer(4, activation="relu")(X, X, X[:, 0] > 0)
    with pytest.raises(RuntimeError, match="came back with another size"):
        y.sum().backward()


def test_data_parallel_is_refused_in_training():
    with pytest.raises(RuntimeError, match="Use DistributedDataParallel"):
        syncnorm.SyncBatchNorm2d(4)._replicate_for_data_parallel()


CHANGES = {
    "a shorter weight": lambda layer: setattr(layer.weight, "data", layer.weight.data[:3]),
    "a bias of another dtype": lambda layer: setattr(layer.bias, "data", layer.bias.data.half()),
    "a buffer of one value": lambda layer: layer.running_mean.set_(torch.zeros(1).expand(4)),
    "a buffer that wants a gradient": lambda layer: layer.running_var.requires_grad_(),
    "a counter with no value": lambda layer: setattr(layer, "num_batches_tracked", torch.zeros(0)),
    "a negative eps": lambda layer: setattr(layer, "eps", -1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_on_one_input_is_checked(change):
    layer, x = syncnorm.SyncBatchNorm(4), torch.randn(3, 4)
    for _ in range(3):
        layer(x)
    CHANGES[change](layer)
    with pytest.raises((ValueError, TypeError), match=r"weight|bias|running_|num_batches|eps"):
        layer(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("role", ["input", "residual"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.nested.nested_tensor(list(x)),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        weakref.proxy,
    ],
    ids=["nested", "sparse", "compressed", "proxy"],
)
def test_a_tensor_that_is_not_dense_is_refused_after_one_that_is(convert, role):
    layer, tensors = syncnorm.SyncBatchNorm(4), {"input": torch.randn(3, 4), "residual": torch.randn(3, 4)}
    layer(**tensors)
    with pytest.raises((TypeError, RuntimeError)):
        layer(**tensors | {role: convert(tensors[role])})
    assert layer.num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("role", ["running_mean", "running_var", "weight", "bias"])
def test_the_function_refuses_a_nested_vector_after_a_dense_one(role):
    vectors = {name: torch.ones(4) for name in ("running_mean", "running_var", "weight", "bias")}
    batch_norm(X, **vectors)
    with pytest.raises(TypeError, match=f"{role} must be a dense tensor"):
        batch_norm(X, **vectors | {role: torch.nested.nested_tensor([torch.ones(4)] * 2)})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("role", ["running_mean", "weight"])
def test_a_layer_refuses_a_nested_vector_after_a_dense_one(role):
    layer = syncnorm.SyncBatchNorm(4)
    layer(torch.randn(3, 4))
    nested = torch.nested.nested_tensor([torch.ones(4)] * 2)
    setattr(layer, role, torch.nn.Parameter(nested) if role == "weight" else nested)
    with pytest.raises(TypeError, match=f"{role} must be a dense tensor"):
        layer(torch.randn(3, 4))
