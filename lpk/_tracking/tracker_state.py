"""The envelope of a tracker's state: plain values and tensors, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lpk._errors import LPKError
from lpk._ranks import Ranks
from lpk._storage.formats import VERSION, migrated
from lpk._storage.plain import checksum, cpu_copy, to_plain

_FORMAT = "lpk tracker"
_SETTINGS_BEFORE_3 = {"parts": None, "tokens": False}
# Each is the size of the weights or more, so only rank 0 stores them.
_SAME_ON_ALL_RANKS = ("snapshot", "momenta")


def packed(settings: dict[str, Any], own: dict[str, Any], ranks: Ranks, copies: bool) -> dict[str, Any]:
    """The state that `Tracker.state_dict` returns, from its `settings` and each rank's `own` part.

    Without `copies` it may share memory with the tracker, and must be stored before the next step.
    """
    if ranks.rank:
        own = own | {"accounts": own["accounts"] | dict.fromkeys(_SAME_ON_ALL_RANKS)}
    plain = to_plain(ranks.gather(own), cpu_copy if copies else _storable)
    return {"format": _FORMAT, "version": VERSION, "settings": settings, "ranks": plain, "checksum": checksum(plain)}


def unpacked(state: Mapping[str, Any], settings: dict[str, Any], rank: int) -> dict[str, Any]:
    """The plain form of one rank's part, if `state` is whole and was saved with the same `settings`."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise LPKError("This is not the state of a Tracker; pass what tracker.state_dict() returned.")
    if (version := state["version"]) > VERSION:
        raise LPKError(f"The state has format version {version}; this lpk reads up to {VERSION}. Upgrade lpk.")
    saved = _SETTINGS_BEFORE_3 | state["settings"]
    for name, value in settings.items():
        if saved[name] != value:
            raise LPKError(
                f"The state was saved with {name}={saved[name]!r}, and this tracker has {name}={value!r}. "
                "Resume with the same settings."
            )
    if (version > 1 or "checksum" in state) and state.get("checksum") != checksum(state["ranks"]):
        raise LPKError("The state is damaged: its content does not match its checksum.")
    own, first = (migrated("rank state", version, state["ranks"][number]) for number in (rank, 0))
    return own | {"accounts": own["accounts"] | {key: first["accounts"][key] for key in _SAME_ON_ALL_RANKS}}


def _storable(tensor: Tensor) -> Tensor:
    """`tensor` on the CPU, copied if it is a view: `torch.save` would store all of what it is a view of."""
    is_whole = tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor.detach() if is_whole else cpu_copy(tensor)
