"""Keeping lpk's own passes from using up the random numbers that training would have drawn."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lpk._interrupts import uninterrupted
from lpk._torch import patches


def random_state(device: torch.device) -> list[Tensor]:
    """The state of torch's generator for the CPU and, if it is another, of that for `device`."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    """Go to a `random_state`; an empty one changes nothing. Call it within `without_drawing`."""
    if not state:
        return
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        spare = torch.Generator(device)
        spare.set_state(state[1])
        _cuda_generator(device).graphsafe_set_state(spare)
    elif device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


def _cuda_generator(device: torch.device) -> torch.Generator:
    """Its state is only ever swapped for another. Writing to it would make cuDNN reseed the dropout of RNNs."""
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@contextmanager
def without_drawing(device: torch.device) -> Iterator[None]:
    """A block after which the generators of torch, NumPy and Python go on as if it had not run.

    Beside another thread, NumPy's and Python's are not rewound, since that thread's numbers would repeat.
    """
    is_alone = threading.active_count() == 1
    with uninterrupted(), torch_rewound(device), others_rewound() if is_alone else patches.diverted_random_numbers():
        yield


@contextmanager
def torch_rewound(device: torch.device) -> Iterator[None]:
    """A block after which torch's generators for the CPU and for `device` are as they were before."""
    rewound = torch.device("cpu") if device.type == "cuda" else device
    state = random_state(rewound)
    if device.type == "cuda":
        generator = _cuda_generator(device)
        users = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        set_random_state(state, rewound)
        if device.type == "cuda":
            generator.graphsafe_set_state(users)


def others_state() -> tuple[object, ...]:
    """The state of NumPy's and Python's generators, in a form that can be compared."""
    _, keys, *place = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *place


@contextmanager
def others_rewound() -> Iterator[None]:
    """A block after which NumPy's and Python's generators are as they were before."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
