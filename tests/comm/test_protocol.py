"""The header and the prediction of lengths, over any history."""

import ctypes
import types
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncnorm.comm import DivergenceError, JobError, shutdown
from syncnorm.comm.channel import FIRST_GUESS, HEADER, Channel, HostMessage, Stop
from syncnorm.comm.device import FRAME, DeviceChannel, DeviceMessage
from syncnorm.comm.groups import group_of
from tests.comm.threads import on_threads
from tests.emulator import emulate_cuda

CPU = torch.device("cpu")
WIDTHS = st.lists(st.sampled_from([1, 5, 5, 129, 8200, 8201, 20000]), min_size=4, max_size=4)
HISTORIES = st.lists(st.integers(0, 3), max_size=30)


@pytest.fixture(autouse=True)
def _spare_this_process(monkeypatch):
    monkeypatch.setattr(shutdown, "caught", "")


@settings(max_examples=20)
@given(st.integers(1, 4), WIDTHS, HISTORIES.filter(len), st.booleans())
def test_sums_are_right_in_any_order(size, widths, history, deferred):
    _, lengths = on_threads(size, widths, lambda layers: layers.check(history), deferred)
    assert len(history) <= len(lengths) <= 2 * len(history)


@settings(max_examples=30)
@given(
    WIDTHS, HISTORIES, st.lists(st.integers(0, 3), min_size=2, max_size=4).filter(lambda at: len(set(at)) > 1)
)
def test_every_rank_sees_any_divergence(widths, history, places):
    def work(layers):
        layers.check(history)
        with pytest.raises(DivergenceError) as caught:
            layers.add(places[layers.rank])
        return str(caught.value)

    messages, _ = on_threads(len(places), widths, work)
    assert len(set(messages)) == 1
    assert all(f"the forward of layer {place} " in messages[0] for place in places)


@settings(max_examples=10)
@given(HISTORIES)
def test_a_deferred_mismatch_spoils_all_later_totals_and_keeps_the_first_culprit(history):
    def work(layers):
        layers.check(history)
        assert layers.add(layers.rank).isnan().all()
        (channel,) = layers.job.channels.values()
        channel.link = lambda tensor: tensor.mul_(2)  # a later header that matches
        assert layers.add(3).isnan().all()
        return channel.fault()

    for rank, fault in enumerate(on_threads(2, [5] * 4, work, deferred=True)[0]):
        assert f"rank {rank}: the forward of layer {rank} " in fault


def test_on_a_device_lengths_depend_on_no_history_which_a_replayed_graph_would_skip():
    widths = [257, 8193, 4096]
    _, lengths = on_threads(2, widths, lambda layers: layers.check([0, 1, 2, 1, 0]), deferred=True)
    assert lengths == [FRAME, FRAME, HEADER + 8193, FRAME, FRAME, HEADER + 8193, FRAME]


def test_a_steady_step_is_one_allreduce_of_its_own_length_for_each_exchange():
    widths = [257, 8193, 4096, 128]
    _, lengths = on_threads(2, widths, lambda layers: layers.check([0, 1, 2, 3] * 3))
    assert lengths[:5] == [FIRST_GUESS] * 5
    assert lengths[5:] == [HEADER + width for width in widths * 3][5:]


def test_a_shared_layer_with_two_successors_needs_no_second_round():
    order = [0, 1, 0, 2] * 4
    _, lengths = on_threads(2, [5, 8000, 9], lambda layers: layers.check(order))
    assert len(lengths) == len(order)


def test_the_header_of_the_largest_job_is_exact():
    assert all(term < 2**53 for term in Stop("anywhere", 5, 1).header(2**17))


def lone_channel(add):
    channel = Channel((0,), 0)
    channel.link = lambda local, total: lambda: add(local, total)
    return channel


def copy(local, total):
    total[:] = local


def test_an_interrupted_exchange_closes_its_group():
    def interrupt(local, total):
        raise KeyboardInterrupt

    message = HostMessage(lone_channel(interrupt), Stop("here", HEADER + 1))
    with pytest.raises(KeyboardInterrupt):
        message.allreduce()
    with pytest.raises(JobError, match="here was cut short by KeyboardInterrupt"):
        message.allreduce()


def test_two_threads_cannot_share_a_group():
    channel = lone_channel(copy)
    channel.enter(Stop("one", HEADER + 1))
    with pytest.raises(JobError, match="in one and in another"):
        HostMessage(channel, Stop("another", HEADER + 1)).allreduce()


def test_a_staged_message_waits_once_for_the_kernel_that_fills_it():
    def run_kernel():
        waits.append(channel.waiting.place)
        (ctypes.c_double * 2).from_address(message.local)[:] = 3.0, 4.0

    waits, channel = [], lone_channel(copy)
    stream = types.SimpleNamespace(device=CPU, synchronize=run_kernel, cuda_stream=0)
    with emulate_cuda():
        message = HostMessage(channel, Stop("here", HEADER + 2), stream)
        assert message.allreduce() == message.first() == 3.0
    assert list((ctypes.c_double * 2).from_address(message.total)) == [3.0, 4.0]
    assert waits == ["here"]


def test_the_watchdog_sees_the_oldest_exchange_that_the_device_has_not_finished():
    channel = DeviceChannel((0,), 0, CPU)
    channel.link = lambda tensor: None
    stops = [Stop(f"stop {serial}", HEADER + 1, serial) for serial in (1, 2, 3)]
    queue, messages = [], [DeviceMessage(channel, stop, CPU) for stop in stops]
    for message in messages:
        message._check = lambda count, check=message._check: queue.append((check, count))
        message.allreduce()
    for (check, count), progress in zip(queue, [(3, stops[1]), (4, stops[2]), (4, None)], strict=True):
        with emulate_cuda():
            check(count)
        assert channel.progress() == progress
    assert channel.fault() is None


def test_a_stream_that_takes_over_waits_for_the_one_before_but_not_across_a_capture(monkeypatch):
    class Stream(str):
        cuda_stream = property(str)

        def wait_stream(self, other):
            waits.append((self, other))

    waits, channel = [], DeviceChannel((0,), 0, CPU)
    monkeypatch.setattr(channel, "on_gpu", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(current))
    monkeypatch.setattr("syncnorm._compat.current_raw_stream", lambda index: current)
    monkeypatch.setattr("syncnorm.comm.device._is_capturing", lambda stream: "graph" in stream)
    for current in "main", "main", "side", "graph", "graph branch":  # noqa: B007 (read by the stand-ins)
        channel.follow_stream()
    assert waits == [("side", "main"), ("graph branch", "graph")]


@pytest.mark.parametrize("deferred", [False, True])
def test_messages_made_under_inference_mode_work_outside_it(deferred):
    def work(layers):
        with torch.inference_mode():
            layers.check([0])
        layers.check([0])

    assert len(on_threads(2, [3], work, deferred)[1]) == 2


@pytest.mark.parametrize(("deferred", "advice"), [(False, 'transport="torch"'), (True, "warm-up")])
def test_a_capture_that_cannot_work_is_refused(monkeypatch, deferred, advice):
    def work(layers):
        layers.job.on_device = "cuda" if deferred else None
        with pytest.raises(JobError, match=advice):
            group_of(layers.job, (0,)).exchange("a layer", "forward", 3).open(torch.device("cuda", 0))

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    on_threads(1, [], work, deferred)


@pytest.mark.parametrize("values", [torch.zeros(3), torch.zeros(1, dtype=torch.float64)])
def test_sum_refuses_values_that_do_not_fit(values):
    def work(layers):
        with pytest.raises(ValueError, match="adds 3 float64 values"):
            group_of(layers.job, (0,)).exchange("a layer", "forward", 3).sum(values)

    assert on_threads(1, [], work)[1] == []


def test_ranks_compare_the_name_and_messages_give_the_shown_one():
    def work(layers):
        group, one = group_of(layers.job, layers.job.ranks), torch.ones(1, dtype=torch.float64)
        assert group.exchange("a layer", "forward", 1, f"mine {layers.rank}").sum(one) == 2
        with pytest.raises(DivergenceError, match=r"forward of left .*\n.*forward of right "):
            group.exchange(f"layer {layers.rank}", "forward", 1, ["left", "right"][layers.rank]).sum(one)

    on_threads(2, [], work)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_dropped_exchange_frees_its_message(deferred):
    def work(layers):
        messages = weakref.WeakSet()
        for width in range(1, 20):
            exchange = group_of(layers.job, (0,)).exchange("a layer", "forward", width)
            exchange.open(CPU).allreduce()
            messages.add(exchange.open(CPU))
        (channel,) = layers.job.channels.values()
        assert len(messages) == 1 and len(getattr(channel, "_stops", ())) <= 1

    on_threads(1, [], work, deferred)
