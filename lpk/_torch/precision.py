"""Float32 that is multiplied with fewer bits, as by TensorFloat-32. Training may be; lpk's own work is not.

A probe's loss would otherwise be too noisy to tell the error of a step's quadrature. The switches are global.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

# For each value of a switch that stands for fewer bits, its rounding.
_ROUNDINGS = defaultdict(float, {"tf32": 2**-10, "high": 2**-10, True: 2**-10, "bf16": 2**-7, "medium": 2**-7})


class Switch(NamedTuple):
    """One of torch's settings of how float32 is multiplied. `full` is its value for all bits.

    `operation` is "matmul", "conv" or "rnn", or None for a switch that those follow until they are set themselves.
    """

    read: Callable[[], Any]
    write: Callable[[Any], object]
    full: Any
    operation: str | None


@functools.cache
def switches(device_type: str) -> list[Switch]:
    """The switches that bear on a kind of device: the older ones first, and then the more general.

    torch's older getters raise once a newer switch disagrees with them, so those are set only if the user has set one.
    """

    def unless_mixed(read: Callable[[], Any], write: Callable[[Any], object], full: Any) -> Switch:
        def value() -> Any:
            try:
                return read()
            except RuntimeError:
                return full

        return Switch(value, write, full, None)

    matmul = unless_mixed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
    older = {"cpu": [(matmul, "matmul")]}
    if device_type == "cuda":
        cudnn = unless_mixed(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False)
        older["cuda"] = [(matmul, "matmul"), (cudnn, "conv"), (cudnn, "rnn")]
    if device_type not in older or not hasattr(torch._C, "_get_fp32_precision_getter"):  # before torch 2.9
        return [switch._replace(operation=operation) for switch, operation in older.get(device_type, ())]

    def newer(backend: str, operation: str) -> Switch:
        read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        own = functools.partial(read, backend, operation), functools.partial(write, backend, operation)
        return Switch(*own, "ieee", None if operation == "all" else operation)

    backend = "cuda" if device_type == "cuda" else "mkldnn"
    general_first = [newer("generic", "all"), *(newer(backend, name) for name in ("all", "matmul", "conv", "rnn"))]
    return [switch for switch, _ in older[device_type]] + general_first


def present_roundings(device_type: str) -> dict[str, float]:
    """The rounding of each operation, or 0 if it has all bits. It is empty if all have."""
    roundings, is_reduced = dict[str, float](), False
    for switch in reversed(switches(device_type)):  # of two switches for one operation, the later has the say
        if switch.operation and switch.operation not in roundings:
            roundings[switch.operation] = rounding = _ROUNDINGS[switch.read()]
            is_reduced |= rounding > 0
    return roundings if is_reduced else {}


class Precision:
    """The switches of one kind of device, for all threads. Of the blocks that are open, the latest has its way."""

    def __init__(self, device_type: str) -> None:
        self._device_type, self._lock = device_type, threading.Lock()
        self._wants_full: dict[object, bool] = {}
        # As the first open block found them: the user's roundings, and the user's value of each switch behind those.
        self._roundings: dict[str, float] = {}
        self._users: list[tuple[Switch, Any]] = []

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Precision":
        return _BY_DEVICE.setdefault(device.type, Precision(device.type))

    @contextmanager
    def set(self, full: bool) -> Iterator[None]:
        """Multiply in `full`, or else as training does, for the block. Enter it inside `uninterrupted`."""
        is_open = self.begin(block := object(), full)
        try:
            yield
        finally:
            if is_open:
                self.end(block)

    def begin(self, block: object, full: bool) -> bool:
        """Open a `block` as `set` does. Return whether it needs an `end`, which it does not if all is in full anyway."""
        with self._lock:
            if not self._wants_full:
                self._roundings = present_roundings(self._device_type)
                if not self._roundings:
                    return False
                self._read_users()
            self._wants_full[block] = full
            self._write()
        return True

    def end(self, block: object) -> None:
        with self._lock:
            del self._wants_full[block]
            self._write()

    def _read_users(self) -> None:
        """The most general switch goes to full first. One that does not follow it was set by the user."""
        self._users = []
        for switch in switches(self._device_type):
            if (value := switch.read()) != switch.full and present_roundings(self._device_type):
                self._users.append((switch, value))
                switch.write(switch.full)

    def _write(self) -> None:
        is_full = next(reversed(self._wants_full.values()), False)
        for switch, value in self._users if is_full else reversed(self._users):
            switch.write(switch.full if is_full else value)

    def rounding_in_training(self, dtype: torch.dtype, operation: str) -> float:
        """The rounding of such an `operation` in a model that also multiplies matrices. Ask inside a `set` block."""
        roundings = self._roundings if dtype == torch.float32 else {}
        return max(torch.finfo(dtype).eps, roundings.get("matmul", 0.0), roundings.get(operation, 0.0))


_BY_DEVICE: dict[str, Precision] = {}
