"""What only a real GPU can show: streams, devices, graphs and the transports' device paths."""

import copy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.jobs import MPIEXEC, run, run_job
from tests.support.reference import channels_last, check, contiguous, draw, make_layer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHAPE = (16, 8, 56, 56)  # few channels, so that many blocks share each and tickets are needed
needs_mpi = pytest.mark.skipif(not shutil.which(MPIEXEC[0]), reason="needs an mpiexec")
both_layouts = pytest.mark.parametrize("arrange", [contiguous, channels_last])


def step(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x, x)
    return [
        y.detach(),
        *torch.autograd.grad(y, [x, *layer.parameters()], dy),
        *map(torch.clone, layer.buffers()),
    ]


def setting(arrange):
    """Two equal layers, an input and a gradient. The first step compiles, which takes time."""
    x, dy = (arrange(torch.randn(SHAPE, device="cuda")) for _ in range(2))
    layer = make_layer(SHAPE[1], activation="relu", momentum=None).cuda()
    step(layer, x, dy)
    return layer, copy.deepcopy(layer), x, dy


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_layouts
def test_reruns_are_bit_identical(arrange):
    layer, twin, x, dy = setting(arrange)
    expected = step(twin, x, dy)
    for _ in range(50):
        assert_identical(step(copy.deepcopy(layer), x, dy), expected)


@both_layouts
def test_kernels_follow_a_side_stream(arrange):
    layer, twin, x, dy = setting(arrange)
    expected, late = step(twin, x, dy), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would find zeros
        actual = step(layer, late.copy_(x), dy)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@both_layouts
def test_streams_at_once_do_not_share_tickets(arrange):
    layer, twin, x, dy = setting(arrange)
    expected = [step(twin, x, dy) for _ in range(10)]
    lanes = [(torch.cuda.Stream(), copy.deepcopy(layer), []) for _ in range(4)]
    torch.cuda.synchronize()
    for stream, own_layer, results in lanes:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            results += [step(own_layer, x, dy) for _ in expected]
    torch.cuda.synchronize()
    for _, _, results in lanes:
        assert_identical(results, expected)


def test_threads_that_never_called_cuda_share_a_stream():
    layer, twin, x, dy = setting(contiguous)
    layers = [copy.deepcopy(layer) for _ in range(4)]
    expected = [step(twin, x, dy) for _ in range(50)]
    with ThreadPoolExecutor(len(layers)) as pool:
        for results in pool.map(lambda own: [step(own, x, dy) for _ in expected], layers):
            assert_identical(results, expected)


@both_layouts
def test_a_masked_step_never_makes_the_host_wait(arrange):
    layer, _, x, dy = setting(arrange)
    mask = torch.rand_like(x[:, 0]) < 0.7
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x.requires_grad_(), mask=mask).backward(dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_mask_that_leaves_one_position_gives_the_bias_and_keeps_the_running_statistics():
    layer, x = make_layer(4).cuda(), torch.randn(3, 4, device="cuda")
    before = layer.running_mean.clone(), layer.running_var.clone()
    y = layer(x, mask=torch.tensor([False, True, False], device="cuda"))
    torch.testing.assert_close(y[1], layer.bias)
    assert_identical((layer.running_mean, layer.running_var), before)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    for device in "cuda:0", "cuda:1":
        check(make_layer(SHAPE[1]), draw([SHAPE]), device)
    assert torch.cuda.current_device() == 0


def check_replays(arrange):
    layer, twin, x, dy = setting(arrange)
    step(layer, x, dy), step(twin, x, dy)  # each layer's first exchange sets up what capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(layer, x, dy)
    for _ in range(3):
        x.normal_(3, 2)
        graph.replay()
        assert_identical(captured, step(twin, x, dy))
    return graph


@both_layouts
def test_a_graph_replays_on_new_data(arrange):
    check_replays(arrange)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_network_trains_as_the_eager_one_does(mode):
    norms = make_layer(8, torch.float64, activation="relu"), make_layer(8, torch.float64, momentum=None)
    eager = torch.nn.Sequential(norms[0], torch.nn.Tanh(), norms[1], torch.nn.Softplus()).cuda()
    model = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(5):
        x = torch.randn(4, 8, 5, 5, dtype=torch.float64, device="cuda", requires_grad=True)
        actual = torch.autograd.grad(compiled(x).square().sum(), [x, *model.parameters()])
        expected = torch.autograd.grad(eager(x).square().sum(), [x, *eager.parameters()])
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-12, atol=1e-12)


def in_a_world_of_one(transport, statements):
    """In a job of its own, because starting a transport changes the process for good."""
    script = f"""if True:
        import pytest, syncnorm, syncnorm.comm
        from tests.cuda.test_on_gpu import *
        syncnorm.init(transport={transport!r})
        with syncnorm.comm.force({transport!r}):
            check(make_layer(SHAPE[1]), draw([SHAPE]), "cuda")
            {statements}
    """
    done = run_job(1, "-c", script) if transport == "mpi" else run([sys.executable, "-c", script])
    assert done.returncode == 0, done.stdout


def test_nccl_adds_and_can_be_captured():
    in_a_world_of_one("torch", "assert 'nccl' in torch.distributed.get_backend(); check_replays(contiguous)")


def test_nccl_starts_again_after_its_process_group_has_ended():
    again = "torch.distributed.destroy_process_group(); syncnorm.init(); check_replays(contiguous)"
    in_a_world_of_one("torch", again)


@needs_mpi
def test_mpi_adds_and_refuses_capture():
    in_a_world_of_one(
        "mpi", "pytest.raises(syncnorm.comm.JobError, check_replays, contiguous).match('capture')"
    )


def two_ranks_on_nccl(ending, folder):
    return run_job(
        2, "-m", "tests.cuda.nccl_ranks", ending, env={"STORE": str(folder / "store")}, timeout=120
    )


@needs_mpi
@pytest.mark.parametrize("ending", ["exit", "destroy"])
def test_two_ranks_on_nccl_are_right_and_finish_with_a_graph_alive(ending, tmp_path):
    done = two_ranks_on_nccl(ending, tmp_path)
    assert done.returncode == 0 and done.stdout.count("RIGHT") == 2, done.stdout


@needs_mpi
def test_two_ranks_on_nccl_end_when_they_diverge(tmp_path):
    done = two_ranks_on_nccl("diverge", tmp_path)
    assert done.stdout.count("RIGHT") == done.stdout.count("ALL NAN True") == 2, done.stdout
    assert done.returncode and "rank 1: the forward of layer 'right'" in done.stdout, done.stdout
