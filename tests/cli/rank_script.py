"""What the launcher's tests run on each rank. It imports no torch, so a job takes under a second."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from syncnorm.comm.environment import detect_launch

RANK = detect_launch().rank
FOR_EVER = 600


def join():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def describe(*_):
    world = join()
    names = ("OMP_NUM_THREADS", "AWKWARD", "CUDA_VISIBLE_DEVICES", "UCX_NET_DEVICES", "RANK", "GROUP_RANK")
    facts = {name: os.environ.get(name) for name in names} | {
        "malloc": [name for name in os.environ if name.startswith("MALLOC_")],
        "rank": world.rank,
        "size": world.size,
        "host": socket.gethostname(),
        "argv": sys.argv,
        "path": sys.path[0],
        "folder": os.getcwd(),
        "cores": sorted(os.sched_getaffinity(0)),
    }
    if everyone := world.gather(facts):
        print("facts", json.dumps(everyone))


def double(number):
    return 2 * number


def chatter():
    if RANK == 0:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # whose worker must find this script
            print("read", input(), *pool.map(double, [21]), file=sys.stderr)
    join().Barrier()
    for number in range(200):
        print("line", number, "of", RANK)
    os.write(2, b"from C \xff\n")
    print("no newline", end="")


def fail(how):
    subprocess.Popen(["sleep", str(FOR_EVER)])
    threading.Thread(target=time.sleep, args=[FOR_EVER]).start()
    if RANK == 1 and how == "early":
        raise RuntimeError("before MPI")
    world = join()
    with open("/proc/self/maps") as maps:
        print("mapped", *{word for word in maps.read().split() if word.startswith("/dev/shm/mpich")})
    time.sleep(0.1)
    world.Barrier()
    if RANK == 1 and how == "exit":
        raise SystemExit(6)
    if (RANK == 1 and how == "leave") or how == "all leave":
        os._exit(0)
    if RANK == 1 and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 1 and how == "abort":
        world.Abort(7)
    time.sleep(FOR_EVER)


def wait(style):
    stops = []

    def report(number, _):
        print("got", signal.Signals(number).name)
        if number in (signal.SIGINT, signal.SIGTERM):
            stops.append(number)

    if style != "unprepared":
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, report)
    subprocess.Popen(["sleep", str(FOR_EVER)])
    join().Barrier()
    print("ready")
    for _ in range(FOR_EVER * 20):
        time.sleep(0.05)
        if stops and style == "saving":
            time.sleep(2.5)  # longer than Open MPI allows on its own
            print("saved")
        if stops and style != "stubborn":
            return


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
