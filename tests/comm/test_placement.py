"""Reading the launcher's environment, and choosing cores, devices and addresses."""

import os
import socket
import sys
import types

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import syncnorm
from syncnorm.comm import JobError, check_group, discovery, groups, network, placement, shutdown, world
from syncnorm.comm.environment import Launch, detect_launch, order_nccl_launches, torchrun_variables
from syncnorm.comm.job import HARMLESS_FORWARDS
from syncnorm.comm.network import choose_address
from syncnorm.comm.placement import core_share, mpi_vendor, thread_count

HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
BY_HAND = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
EXPORTED = torchrun_variables(Launch("srun", 1, 2, 0, 1), 1, "node", 1234)
TORCHRUN = BY_HAND | {"TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("environ", "launch"),
    [
        ({}, Launch()),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, Launch()),
        (HYDRA | SRUN, Launch("hydra", 3, 4, 1, 2)),
        (OPEN_MPI | BY_HAND, Launch("openmpi", 3, 4, 1, 2)),
        (OPEN_MPI | TORCHRUN, Launch("torchrun", 5, 8, 1, 4)),
        (SRUN | BY_HAND, Launch("env", 5, 8, 1, 4)),
        (SRUN | EXPORTED, Launch("srun", 1, 2, 0, 1)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, Launch("srun", 1, 2, 0, 3)),
        ({"PMIX_RANK": "3"}, Launch("pmix", 3, 4, 0, 1)),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4", "PMIX_RANK": "0"}, Launch("pals", 0, 4, 0, 4)),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, Launch("env", 1, 2, 1, 2)),
        (SRUN | {"WORLD_SIZE": "1", "PMI_SIZE": "2"}, Launch("srun", 1, 2, 0, 1)),
    ],
)
def test_the_innermost_launcher_counts(environ, launch):
    assert detect_launch(environ) == launch


def test_a_garbled_variable_is_named():
    with pytest.raises(JobError, match="WORLD_SIZE must be a whole number, not 'two'"):
        detect_launch({"WORLD_SIZE": "two"})


@pytest.mark.parametrize(
    ("environ", "torch_size", "transport"),
    [
        ({}, 0, None),
        ({}, 1, None),
        ({}, 2, "torch"),
        (HYDRA, 0, "mpi"),
        (HYDRA, 1, "mpi"),
        (HYDRA, 4, "mpi"),
        (HYDRA, 8, "torch"),
        (HYDRA | TORCHRUN, 0, "torch"),
        (SRUN, 0, "mpi"),
        (SRUN, 2, "torch"),
        (SRUN | EXPORTED, 2, "mpi"),
        ({"PMIX_RANK": "0"}, 0, "mpi"),
        ({"PALS_RANKID": "0"}, 4, "torch"),
    ],
)
def test_the_automatic_transport(monkeypatch, environ, torch_size, transport):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(discovery, "mpi_jobs", {})
    monkeypatch.setattr(dist, "is_initialized", lambda: torch_size > 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: torch_size)
    assert discovery.automatic_transport() == transport


@pytest.mark.parametrize(
    ("bindings", "smt", "threads"),
    [
        ([range(16)] * 4, 1, 4),
        ([range(16)] * 4, 2, 2),
        ([range(8), range(8, 16)], 1, 8),
        ([range(8), range(8), range(8, 16)], 1, 4),
        ([[0], [1]], 2, 1),
        ([range(2)] * 16, 1, 1),
    ],
)
def test_cores_are_divided_unless_the_user_has_chosen(monkeypatch, bindings, smt, threads):
    monkeypatch.setattr(placement, "threads_per_core", lambda: smt)
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    monkeypatch.setenv("MKL_NUM_THREADS", "")
    assert thread_count(core_share(bindings[0], bindings)) == threads
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    assert thread_count(core_share(bindings[0], bindings)) is None


@given(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=1, max_size=8))
def test_the_shares_add_up_to_the_cores(bindings):
    assert sum(core_share(mine, bindings) for mine in bindings) == len(set().union(*bindings))


@pytest.mark.parametrize(
    ("requested", "local_rank", "gpus", "device"),
    [
        (None, 3, 0, "cpu"),
        (None, 3, 8, "cuda:3"),
        (None, 3, 1, "cuda:0"),  # --gpus-per-task=1
        ("cuda", 3, 2, "cuda:1"),
        ("cuda:1", 0, 2, "cuda:1"),
        ("cuda:0", 1, 2, "cuda:0"),
        ("cpu", 3, 8, "cpu"),
    ],
)
def test_the_device(monkeypatch, requested, local_rank, gpus, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert world._choose_device(requested, local_rank) == torch.device(device)


@pytest.mark.parametrize(("requested", "gpus"), [("cuda", 0), ("cuda:2", 2), ("mps", 1)])
def test_a_device_that_is_not_there(monkeypatch, requested, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(ValueError, match=requested):
        world._choose_device(requested, 0)


def test_the_address_is_one_that_other_nodes_can_reach():
    everywhere = {"127.0.0.1/8": "lo", "172.17.0.1/16": "docker0"}
    first = everywhere | {"192.168.7.1/24": "usb0", "10.0.0.1/24": "eth0", "10.1.0.1/24": "ib0"}
    second = everywhere | {"10.0.0.2/24": "eth0", "10.1.0.2/24": "ib0"}
    assert choose_address([first]) == "127.0.0.1"
    assert choose_address([first, second]) == "10.0.0.1"
    assert choose_address([first, second], ["ib0"]) == "10.1.0.1"


@pytest.mark.parametrize(
    ("spec", "error", "words"),
    [
        ("nodes", ValueError, '"node"'),
        (0, ValueError, "at least one"),
        (dist.GroupMember.NON_GROUP_MEMBER, ValueError, "not a member"),
        (True, TypeError, "bool"),
        (2.0, TypeError, "float"),
        ([0, 1], TypeError, "list"),
    ],
)
def test_a_bad_group(spec, error, words):
    with pytest.raises(error, match=words):
        check_group(spec)


@pytest.mark.parametrize(
    "arguments", [{"transport": "nccl"}, {"timeout": 0}, {"timeout": float("nan")}, {"timeout": "60"}]
)
def test_bad_arguments_to_init(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        syncnorm.init(**arguments)


@pytest.mark.parametrize(
    ("environ", "wanted", "transport"),
    [(HYDRA, "auto", "torch"), (HYDRA, "mpi", "mpi"), ({}, "auto", None)],
)
def test_the_variable_is_the_default_transport(monkeypatch, environ, wanted, transport):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    for name, value in (environ | {"SYNCNORM_TRANSPORT": "torch"}).items():
        monkeypatch.setenv(name, value)
    assert discovery.transport(wanted) == transport
    monkeypatch.setenv("SYNCNORM_TRANSPORT", "nccl")
    with pytest.raises(ValueError, match=r"SYNCNORM_TRANSPORT .* not 'nccl'"):
        discovery.transport("auto")


@pytest.fixture
def unreachable(monkeypatch):
    """A rank of torchrun's before init_process_group."""
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(discovery, "detect_launch", lambda: detect_launch(TORCHRUN))
    groups.forget()
    yield
    groups.forget()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_forward_without_the_other_ranks_is_local_and_its_backward_is_an_error(unreachable, dtype):
    x = torch.randn(5, 4, dtype=dtype)
    y = syncnorm.SyncBatchNorm1d(4, dtype=dtype)(x)
    torch.testing.assert_close(y, torch.nn.BatchNorm1d(4, dtype=dtype)(x))
    with pytest.raises(JobError, match=r"backward .* torch.distributed is not running"):
        y.sum().backward()


def test_so_is_a_long_run_of_forwards(unreachable):
    layer = syncnorm.SyncBatchNorm1d(4)
    with pytest.raises(JobError, match="not running"):
        for _ in range(2 * HARMLESS_FORWARDS):
            layer(torch.randn(5, 4))
    assert layer.num_batches_tracked >= HARMLESS_FORWARDS


@pytest.mark.parametrize(
    ("others", "agreed"),
    [(["GPU b"], "cpu:gloo,cuda:nccl"), (["GPU a"], "gloo"), ([""], "gloo"), (["GPU b", "no GPU"], None)],
)
def test_the_ranks_agree_on_a_backend(monkeypatch, others, agreed):
    store, started = dist.HashStore(), []
    for rank, text in enumerate(others, 1):
        store.set(f"gpu/{rank}", text)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="a"))
    monkeypatch.setattr(dist, "init_process_group", lambda name, **_: started.append(name))
    arguments = store, 0, 1 + len(others), torch.device("cuda", 0), False
    if agreed:
        world._start_torch(*arguments)
    else:
        with pytest.raises(JobError, match="No GPU is visible to rank 2"):
            world._start_torch(*arguments)
    assert started == [agreed] * bool(agreed)


@pytest.mark.parametrize(("users", "value"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")])
def test_nccl_orders_its_launches_unless_the_user_has_chosen(monkeypatch, users, value):
    monkeypatch.setattr(os, "environ", dict(users))
    order_nccl_launches()
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == value


def test_windows_is_said_to_be_unsupported(monkeypatch):
    with monkeypatch.context() as windows, pytest.raises(JobError, match="not supported on Windows"):
        windows.setattr(sys, "platform", "win32")
        shutdown.guard(0)


def test_crays_mpi_is_told_from_mpich():
    banner = "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)"
    cray = types.SimpleNamespace(get_vendor=lambda: ("MPICH", (3, 4, 0)), Get_library_version=lambda: banner)
    assert mpi_vendor(cray) == "Cray MPICH"


def test_a_reserved_port_is_taken_but_a_store_can_listen_on_it():
    address = network.reserved_port().getsockname()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    socket.create_server(address).close()
