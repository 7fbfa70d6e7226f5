"""What differs between devices, as far as torch has no function that tells."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def has_float64(device: torch.device | str) -> bool:
    """Whether `device` can hold float64. MPS cannot."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def moved(tensor: Tensor, device: torch.device | str, copy: bool = False) -> Tensor:
    """`tensor` on `device`. One in float64 stays on the CPU if the device has none."""
    if tensor.device == device and not copy:
        return tensor
    stays = tensor.dtype == torch.float64 and not has_float64(device)
    return tensor.to("cpu" if stays else device, copy=copy)


def where_float64_works(tensor: Tensor) -> Tensor:
    """`tensor` as it is, or on the CPU if its device has no float64."""
    return tensor if has_float64(tensor.device) else tensor.cpu()


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """A block in which `device` is the current one of its kind, if its kind has such a thing."""
    choose = getattr(getattr(torch, device.type, None), "device", None)
    return nullcontext() if choose is None or device.index is None else choose(device)


def devices_in_use() -> list[torch.device]:
    """The present accelerator, if any, and the other GPUs that hold memory. To use any other would start it."""
    if torch.cuda.is_available():
        current, numbers = torch.cuda.current_device(), range(torch.cuda.device_count())
        return [torch.device("cuda", n) for n in numbers if n == current or torch.cuda.memory_reserved(n)]
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [] if accelerator is None else [accelerator]
