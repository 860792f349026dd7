import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from syncnorm import BinaryConv2d, BinaryLinear
from syncnorm.binary import RatioSchedule


def make_model():
    return nn.Sequential(BinaryConv2d(1, 2, 1), nn.Sequential(BinaryLinear(2, 2)))


def ratios(model, schedule, steps):
    seen = []
    for _ in range(steps):
        assert model[0].ratio == model[1][0].ratio == schedule.ratio
        seen.append(schedule.ratio)
        schedule.step()
    return seen


def test_the_default_is_the_papers_stages():
    model = make_model()
    assert ratios(model, RatioSchedule(model, 8), 10) == [0.5, 0.5, 0.75, 0.75, 0.875, 0.875, 1, 1, 1, 1]


@given(stages=st.integers(1, 6), extra=st.integers(0, 30))
def test_stages_are_even_and_progress_restarts_with_each(stages, extra):
    model, total = make_model(), stages + extra
    schedule = RatioSchedule(model, total, [index / stages for index in range(stages)])
    seen = ratios(model, schedule, total)
    lengths = [seen.count(ratio) for ratio in schedule.stages]
    assert seen == sorted(seen) and max(lengths) - min(lengths) <= 1
    expected = [step / length for length in lengths for step in range(length)]
    assert [schedule.progress(step) for step in range(total + 2)] == [*expected, 1, 1]


def test_a_resumed_schedule_continues():
    model, restored = make_model(), make_model()
    schedule, resumed = RatioSchedule(model, 12), RatioSchedule(restored, 12)
    ratios(model, schedule, 5)
    resumed.load_state_dict(schedule.state_dict())
    assert ratios(restored, resumed, 8) == ratios(model, schedule, 8)


@pytest.mark.parametrize(
    ("total_steps", "stages", "message"),
    [(8, [0.5, 75, 100], "fraction"), (8, [], "needs a stage"), (1, [0.5, 1], "total_steps=1")],
)
def test_a_bad_schedule_leaves_the_model_unchanged(total_steps, stages, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        RatioSchedule(model, total_steps, stages)
    assert model[0].ratio == 1


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match="no binary layers"):
        RatioSchedule(nn.Linear(2, 2), 8)
