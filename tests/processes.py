"""Running a function in other processes. Importing torch takes seconds, so they are forked where that will do."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

# Autograd refuses to run in a fork of a process that has a GPU.
FORK = multiprocessing.get_context("fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn")
FRESH = multiprocessing.get_context("spawn")


def run_to_the_end(*processes, seconds=200):
    """Start the processes and assert that all succeed. One that fails leaves its traceback in the captured stderr."""
    deadline, running = time.monotonic() + seconds, list(processes)
    for process in processes:
        process.start()
    while running and time.monotonic() < deadline and not any(process.exitcode for process in processes):
        multiprocessing.connection.wait([process.sentinel for process in running], 1)
        running = [process for process in running if process.is_alive()]
    for process in running:
        process.kill(), process.join()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def on_two_ranks(work, folder):
    """Call `work(rank, folder)` on two gloo ranks. One is a new interpreter, so their sets differ in order."""
    ranks = (kind.Process(target=_be_a_rank, args=(work, rank, folder)) for rank, kind in enumerate((FORK, FRESH)))
    run_to_the_end(*ranks)


def _be_a_rank(work, rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=100), world_size=2, rank=rank)
    work(rank, folder)
    dist.barrier()
    # A thread of gloo's may still be freeing a tensor. That aborts Python if it is exiting, and can hang a join.
    os._exit(0)
