"""A value as a JSON description and one run of bytes, however many tensors it has."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._storage.plain import TENSOR, raw_bytes, to_plain


def packed(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """The description of a `value` that `to_plain` takes, and in pieces the bytes that the description points into."""
    pieces, end = [np.zeros(1, np.uint8)], 1  # never empty

    def set_aside(tensor: Tensor) -> dict[str, Any]:
        nonlocal end
        pieces.append(raw_bytes(tensor))
        start, end = end, end + tensor.nbytes
        return {TENSOR: [start, end, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}

    return json.dumps(to_plain(value, set_aside)).encode(), pieces


def unpacked(description: bytes | bytearray, data: Tensor) -> Any:
    """The plain form of the value that was `packed` as this `description`, with its pieces joined in `data`."""

    def with_tensor(entry: dict[str, Any]) -> Any:
        if TENSOR not in entry:
            return entry
        start, end, dtype, shape = entry[TENSOR]
        return data[start:end].clone().view(vars(torch)[dtype]).view(shape)

    return json.loads(description, object_hook=with_tensor)
