"""The layer in the ways people train with it."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from mpi4py import MPI
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.reference import activate, assert_matches, check, draw, make_layer
from tests.support.training import assert_same_gradients, assert_same_state, batch, loss_of, pair

pytestmark = pytest.mark.mpi


def test_ddp_tracks_one_process_on_the_whole_batch(world, device):
    ours, reference = pair(device)
    wrapped = DistributedDataParallel(ours)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9) for model in (ours, reference)]
    for _ in range(8):
        images, mine = batch(world)
        for model, x, optimizer in zip(
            (wrapped, reference), (images[mine].to(device), images), optimizers, strict=True
        ):
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            optimizer.step()
        assert_same_state(ours, reference)


def test_accumulating_gradients_with_no_sync(world):
    ours, reference = pair()
    wrapped, (first, mine), (second, _) = DistributedDataParallel(ours), batch(world), batch(world)
    with wrapped.no_sync():
        loss_of(wrapped(first[mine])).backward()
    loss_of(wrapped(second[mine])).backward()
    for images in first, second:
        loss_of(reference(images)).backward()
    assert_same_gradients(ours, reference)
    assert_same_state(ours, reference)


def test_several_calls_before_one_backward(world):
    ours, reference = pair()
    wrapped, (real, mine), (fake, _) = DistributedDataParallel(ours), batch(world), batch(world)
    (loss_of(wrapped(real[mine])) - loss_of(wrapped(3 * fake[mine]))).backward()
    (loss_of(reference(real)) - loss_of(reference(3 * fake))).backward()
    assert_same_gradients(ours, reference)
    assert_same_state(ours, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_the_buffers_once(world, device, reentrant):
    (ours, reference), (images, mine) = pair(device), batch(world)
    loss_of(checkpoint(ours, images[mine].to(device).requires_grad_(), use_reentrant=reentrant)).backward()
    loss_of(reference(images)).backward()
    assert_same_gradients(ours, reference, world.size)
    assert_same_state(ours, reference)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_local_on_one_rank_with_backward_outside_the_block(world, reentrant):
    (ours, reference), (images, _) = pair(), batch(world)
    if world.rank == 0:
        alone, x = syncnorm.local()(ours.forward), images.clone().requires_grad_()
        loss_of(alone(x) if reentrant is None else checkpoint(alone, x, use_reentrant=reentrant)).backward()
        loss_of(reference(images)).backward()
        assert_same_gradients(ours, reference)
        assert_same_state(ours, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_local_inside_a_checkpoint_that_also_synchronizes(world, reentrant):
    (ours, _), (images, mine) = pair(), batch(world)

    def both(x):
        together = ours(x).tanh()
        with syncnorm.local():
            return together + ours(x).tanh()

    x, plain = (images[mine].clone().requires_grad_() for _ in range(2))
    loss_of(checkpoint(both, x, use_reentrant=reentrant)).backward()
    loss_of(both(plain)).backward()
    assert_matches(x.grad, plain.grad)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_nested_checkpoints_recomputed_on_another_thread_as_on_a_gpu(world, reentrant, inside):
    (ours, reference), (images, mine) = pair(), batch(world)

    body = syncnorm.local()(ours.forward) if inside else ours

    def nested(x):
        return checkpoint(lambda x: checkpoint(body, x, use_reentrant=reentrant), x, use_reentrant=True)

    def forward():
        x = images[mine].clone().requires_grad_()
        with syncnorm.local():
            ours(x)
        return loss_of(nested(x))

    # Each new thread numbers its autograd nodes from 0.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        second.submit(first.submit(forward).result().backward).result()
    loss_of(reference(images[mine] if inside else images)).backward()
    assert_same_gradients(ours, reference, 1 if inside else world.size)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_local_and_a_synchronized_call_share_one_checkpointed_backward(world, reentrant):
    (ours, reference), (images, mine) = pair(), batch(world)
    x = images[mine].clone().requires_grad_()
    together = checkpoint(ours, x, use_reentrant=reentrant)
    alone = checkpoint(syncnorm.local()(ours.forward), x, use_reentrant=reentrant)
    with syncnorm.local():
        (loss_of(together) + loss_of(alone)).backward()
    (
        loss_of(reference(images)) + sum(loss_of(reference(part)) for part in images.split(2)) / world.size
    ).backward()
    assert_same_gradients(ours, reference, world.size)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, False),
        ({"activation": "relu"}, False),
        ({"activation": "leaky_relu"}, True),
        ({"activation": "silu"}, False),
        ({"use_global_stats": True}, True),
    ],
    ids=str,
)
def test_second_and_third_derivatives(world, device, options, fused):
    shards = draw(
        [(rank * 2 + 3, 4, 5) if rank != 2 else (0, 4, 5) for rank in range(world.size)], torch.float64
    )
    layer = make_layer(4, torch.float64, **options)
    whole, residual = torch.cat([shard.x for shard in shards]), torch.cat([shard.dy for shard in shards])
    mask = torch.rand(len(whole), 5) < (0.7 if fused else 2)
    start = sum(len(shard.x) for shard in shards[: world.rank])
    mine = slice(start, start + len(shards[world.rank].x))

    def derivatives(function, x, weight):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        second, by_weight = torch.autograd.grad(first.square().sum(), [x, weight], create_graph=True)
        return first, second, torch.autograd.grad(second.sin().sum(), x)[0], by_weight

    def reference(x):
        rows = x.movedim(1, -1)[mask]
        mean, var = (
            (layer.running_mean, layer.running_var)
            if layer.use_global_stats
            else (rows.mean(0), rows.var(0, False))
        )
        y = (x.movedim(1, -1) - mean) * (var + layer.eps).rsqrt() * layer.weight + layer.bias
        return activate(layer, y.movedim(-1, 1) + fused * residual) * mask[:, None]

    *expected, expected_by_weight = derivatives(reference, whole, layer.weight)
    layer.to(device)
    extras = (residual[mine].to(device), mask[mine].to(device)) if fused else ()
    *actual, by_weight = derivatives(lambda x: layer(x, *extras), whole[mine].to(device), layer.weight)
    for order, (ours, theirs) in enumerate(zip(actual, expected, strict=True), 1):
        assert_matches(ours, theirs[mine], f"order {order}", theirs.detach().abs().max(), tolerance=1e-10)
    assert_matches(MPI.COMM_WORLD.allreduce(by_weight.detach().cpu()), expected_by_weight, tolerance=1e-10)


def test_autocast_skips_the_step_on_every_rank_after_one_overflows(world):
    ours, _ = pair(dtype=torch.float32)
    optimizer, scaler = torch.optim.SGD(ours.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=16)
    for overflow in False, True:
        before, (images, mine) = ours[0].weight.detach().clone(), batch(world)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = ours(images[mine].float() * (1e6 if overflow and world.rank == 0 else 1))
        scaler.scale(loss_of(y.float())).backward()
        scaler.step(optimizer)
        scaler.update()
        assert y.dtype == torch.float16
        assert torch.equal(ours[0].weight, before) == overflow
        assert all(buffer.isfinite().all() for buffer in ours.buffers())


def test_training_under_inference_mode_then_with_gradients(world):
    (ours, reference), (images, mine) = pair(), batch(world)
    with torch.inference_mode():
        assert_matches(ours(images[mine]), reference(images)[mine])
    loss_of(ours(images[mine])).backward()
    loss_of(reference(images)).backward()
    assert_same_gradients(ours, reference, world.size)
    assert_same_state(ours, reference)


def test_update_bn_of_an_averaged_model(world):
    ours, reference = (torch.optim.swa_utils.AveragedModel(model) for model in pair())
    batches = [batch(world) for _ in range(3)]
    torch.optim.swa_utils.update_bn([images[mine] for images, mine in batches], ours)
    torch.optim.swa_utils.update_bn([images for images, _ in batches], reference)
    assert_same_state(ours, reference)


def test_rank_0_builds_wraps_copies_saves_and_evaluates_alone(world):
    if world.rank == 0:
        extra = pair()
    (ours, reference), (images, mine) = pair(), batch(world)
    if world.rank == 0:
        extra = nn.ModuleDict({"student": ours, "average": copy.deepcopy(ours).eval()})
        torch.save(extra, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert_matches(loaded["average"](images), copy.deepcopy(reference).eval()(images))
    assert_matches(ours(images[mine]), reference(images)[mine])
    assert_same_state(pickle.loads(pickle.dumps(ours)), reference)


@pytest.mark.mpi(min_size=2)
def test_a_subgroup_survives_a_copy_and_is_never_lost_silently(world):
    communicator = MPI.COMM_WORLD.Split(world.rank // 2)
    shards = draw([(3, 4, 2)] * world.size)[world.rank // 2 * 2 :][:2]
    layer = make_layer(4, process_group=communicator)
    check(copy.deepcopy(layer), shards, "cpu", world.rank % 2)
    loaded = pickle.loads(pickle.dumps(layer))
    check(loaded.eval(), shards, "cpu", world.rank % 2)
    with pytest.raises(RuntimeError, match="Set its `process_group` again"):
        loaded.train()(shards[0].x)
    loaded.process_group = communicator
    check(loaded, shards, "cpu", world.rank % 2)


def test_recompute_stats_with_uneven_numbers_and_sizes_of_batches(world, device):
    model = nn.Sequential(nn.Dropout(), *(make_layer(3, torch.float64) for _ in range(2))).to(device)
    model[2].eval()
    batches = [
        [torch.randn(2 + step, 3, 4).double() + step - rank for step in range(2 + rank)]
        for rank in range(world.size)
    ]
    syncnorm.recompute_stats(model, [(x, "labels") for x in batches[world.rank]])
    steps = [torch.cat([own[step] for own in batches if step < len(own)]) for step in range(1 + world.size)]
    for layer in model[1:].cpu():
        variance, mean = torch.var_mean(torch.cat(steps), (0, 2))
        assert_matches(layer.running_mean, mean)
        assert_matches(layer.running_var, variance)
        assert layer.num_batches_tracked == len(steps)
        steps = [F.batch_norm(x, None, None, layer.weight, layer.bias, True) for x in steps]
    assert [module.training for module in model] == [True, True, False]
    check(model[1], draw([(2, 3)] * world.size, torch.float64), device, world.rank)


@pytest.mark.parametrize(
    ("value", "message"), [(None, "at least one batch on every rank"), (torch.nan, "not finite")]
)
def test_recompute_stats_fails_on_every_rank_and_changes_nothing(world, value, message):
    layer = make_layer(3)
    before = copy.deepcopy(layer)
    spoiled = [] if value is None else [torch.full((2, 3), value)]
    with pytest.raises(ValueError, match=message):
        syncnorm.recompute_stats(layer, spoiled if world.rank == 0 else [torch.randn(2, 3)])
    assert_same_state(layer, before)
