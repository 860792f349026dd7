import copy
import io
import itertools
import math
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

from syncnorm import BinaryLinear, binary
from tests.binary.reference import drawn, errors, real_filters
from tests.emulator import emulate_cuda


def wide_layer(**options):
    return BinaryLinear(16, 64, bias=False, ratio=0.5, **options)


def sequential_draw(weights, kept):
    """The probability of each set, when a roulette is spun `kept` times without replacement."""
    chances = Counter()
    for order in itertools.permutations(range(len(weights)), kept):
        left, chance = sum(weights), 1.0
        for index in order:
            chance *= weights[index] / left
            left -= weights[index]
        chances[tuple(sorted(order))] += chance
    return chances


def p_value(counts, chances):
    total = sum(counts.values())
    statistic = sum((counts[key] - total * chance) ** 2 / (total * chance) for key, chance in chances.items())
    return torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), torch.tensor(statistic / 2)).item()


def uneven_layer(ratio):
    layer = BinaryLinear(2, 5, bias=False, ratio=ratio)
    layer.weight.data = torch.tensor([[1, 0.8], [-2, 1.2], [3, -1.2], [0.5, 0.1], [-1, -0.02]])
    return layer


@pytest.mark.parametrize("kept", [1, 2, 3])
@torch.no_grad()
def test_frequencies_match_the_sequential_roulette(kept):
    layer = uneven_layer(1 - kept / 5)
    used = torch.stack([layer._mixed_weight() for _ in range(10000)])
    rows = (used == layer.weight).all(2).nonzero()[:, 1].view(-1, kept).tolist()
    counts, weights = Counter(map(tuple, rows)), errors(layer.weight).tolist()
    assert p_value(counts, sequential_draw(weights, kept)) > 1e-3
    assert p_value(counts, sequential_draw([weight**1.15 for weight in weights], kept)) < 1e-6


@torch.no_grad()
def test_steps_and_layers_draw_independently():
    first, scaled = uneven_layer(0.8), uneven_layer(0.8)
    scaled.weight.mul_(2)
    clones = binary.convert(nn.Sequential(nn.Linear(2, 5), nn.Linear(2, 5)))
    for clone in clones:
        clone.ratio, clone.weight = 0.8, first.weight
    picks = [
        torch.stack([layer._mixed_weight() for _ in range(3000)])
        .eq(layer.weight)
        .all(2)
        .nonzero()[:, 1]
        .tolist()
        for layer in (first, scaled, *clones)
    ]
    single = sequential_draw(errors(first.weight).tolist(), 1)
    joint = {a + b: single[a] * single[b] for a in single for b in single}
    for left, right in (picks[0][::2], picks[0][1::2]), picks[:2], picks[2:]:
        assert p_value(Counter(zip(left, right, strict=True)), joint) > 1e-3


@pytest.mark.parametrize("shape", [(64, 16), (9, 700), (4100, 2)])
def test_the_gpu_kernels_draw_what_the_cpu_does(shape):
    layer = BinaryLinear(shape[1], shape[0], ratio=0.7)
    twin = copy.deepcopy(layer)
    with emulate_cuda() as gpu:
        used = twin._mixed_weight()
    assert torch.equal(used, layer._mixed_weight())
    assert len(gpu.launches) == (3 if shape[0] > 4096 else 2)


def test_a_cuda_graph_cannot_freeze_a_draw():
    layer = wide_layer()
    with emulate_cuda() as gpu:
        gpu.capturing = True
        with pytest.raises(RuntimeError, match="CUDA graph"):
            drawn(layer)
        layer.ratio = 1
        assert drawn(layer) == [] and len(gpu.launches) == 1


def test_draws_neither_use_nor_disturb_torchs_generator():
    layer = wide_layer()
    twin, before = copy.deepcopy(layer), torch.get_rng_state()
    sequence = [drawn(layer) for _ in range(3)]
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(99)
    assert [drawn(twin) for _ in range(3)] == sequence
    assert len({tuple(draw) for draw in sequence}) == 3


def test_evaluation_is_fixed_and_leaves_the_sequence_alone():
    layer = wide_layer()
    twin = copy.deepcopy(layer)
    with torch.inference_mode():
        assert drawn(layer.eval()) == drawn(layer)
    assert drawn(layer.train()) == drawn(twin)


def through_state_dict(layer):
    torch.save(layer.state_dict(), file := io.BytesIO())
    restored = BinaryLinear(16, 64, bias=False)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return restored


@pytest.mark.parametrize(
    "restore", [through_state_dict, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_restored_layer_continues_the_draws_and_ratio(restore):
    layer = wide_layer()
    layer.ratio = 2 / 3
    drawn(layer)
    restored = restore(layer)
    assert restored.ratio == 2 / 3
    assert [drawn(restored) for _ in range(3)] == [drawn(layer) for _ in range(3)]


def test_casts_leave_the_state_alone():
    layer = wide_layer()
    layer.set_extra_state(torch.tensor([1, 7 * 10**17, 2**32 - 1, 2**40 + 1]))
    before = layer.get_extra_state()
    layer.half().to(torch.bfloat16).type(torch.float64)
    assert torch.equal(layer.get_extra_state(), before)
    assert len(drawn(layer)) == math.floor(0.3 * 64)


def test_a_float_checkpoint_loads_strictly_and_keeps_the_ratio():
    layer, plain = wide_layer(), nn.Linear(16, 64, bias=False)
    checkpoint = plain.state_dict()
    layer.load_state_dict(checkpoint)
    assert torch.equal(layer.weight, plain.weight) and list(checkpoint) == ["weight"]
    assert len(real_filters(layer._mixed_weight())) == 32


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.tensor([2, 0, 0, 0, 0]), "newer syncnorm"),
        (torch.tensor([1, 0, 0]), "damaged"),
        (torch.tensor([1, 2 * 10**18, 0, 0]), "damaged"),
        (torch.tensor([1, 0, 0, -5]), "damaged"),
        (torch.tensor([1.0, 0, 0, 0]), "cast, summed or averaged"),
    ],
)
def test_bad_state_leaves_the_layer_unchanged(saved, message):
    layer = wide_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict({"weight": torch.zeros(64, 16), "_extra_state": saved})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("average", [sum, lambda values: sum(values) / len(values)], ids=["sum", "mean"])
def test_averaged_checkpoints_name_the_entry_to_leave_out(average, count):
    model = torch.nn.Sequential(BinaryLinear(4, 4))
    averaged = {key: average([value] * count) for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'0\._extra_state' .* averaged, copy that entry"):
        model.load_state_dict(averaged)


def test_an_average_of_the_weights_keeps_its_own_ratio():
    model = BinaryLinear(4, 4, ratio=0.5)
    average = torch.optim.swa_utils.AveragedModel(model)
    average.module.ratio = 1
    for _ in range(3):
        average.update_parameters(model)
    assert average.module.ratio == 1
