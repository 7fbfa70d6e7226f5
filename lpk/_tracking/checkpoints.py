"""A tracker's state as plain values and tensors, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lpk._errors import LPKError
from lpk._files import VERSION
from lpk._plain import from_plain, to_plain
from lpk._tracking.subject import optimized_parameters

if TYPE_CHECKING:
    from lpk._tracking.tracker import Tracker

_FORMAT = "lpk tracker"


def _settings(tracker: "Tracker") -> dict[str, Any]:
    options, has_probes = tracker._options, tracker._ledger is not None or tracker._probes_are_train
    settings = {"quadrature": options.quadrature, "rtol": float(options.rtol), "kernel": options.kernel}
    return {**settings, "probes": has_probes, "optimizer": tracker._method, "ranks": tracker._ranks.size}


def save(tracker: "Tracker") -> dict[str, Any]:
    if tracker._waiting_state is not None:
        return tracker._waiting_state
    own = {
        "totals": tracker._totals,
        "weights": tracker._fingerprint,
        "started": sorted(tracker._reader.started),
        "snapshots": tracker._snapshots.state(),
        "ledger": None if tracker._ledger is None else tracker._ledger.state(),
        "recording": None if tracker._recording is None else tracker._recording.token,
    }
    ranks = to_plain(tracker._ranks.gather(own), lambda tensor: tensor.detach().to("cpu", copy=True))
    return {"format": _FORMAT, "version": VERSION, "settings": _settings(tracker), "ranks": ranks}


def load(tracker: "Tracker", state: Mapping[str, Any]) -> None:
    """Nothing is changed unless the whole state fits."""
    _require_same_settings(tracker, state)
    if tracker._probes_are_train and tracker._ledger is None:  # the probes come with the first `watch`
        tracker._waiting_state = dict(state)
        return
    sandbox, ledger, plain = tracker._sandbox, tracker._ledger, state["ranks"][tracker._ranks.rank]

    def copied(value: Any, device: Any) -> Any:
        return from_plain(value, lambda tensor: tensor.to(device, copy=True))

    snapshots, totals = copied(plain["snapshots"], sandbox.device), copied(plain["totals"], "cpu")
    known = dict(sandbox.model.named_parameters()) | optimized_parameters(sandbox.model, tracker._optimizer, True)
    for name, weight in snapshots["weights"].items():
        if name not in known or known[name].shape != weight.shape:
            raise LPKError(f"The state is of another model: it has a parameter {name} of shape {tuple(weight.shape)}.")
    if tracker._num_samples is not None and totals.samples > tracker._num_samples:
        raise LPKError(f"The state has {totals.samples} training samples, and this tracker {tracker._num_samples}.")
    if ledger is not None and plain["ledger"] is not None:
        if plain["ledger"]["probes"] != ledger.fingerprint:
            raise LPKError("The state was saved with other probes or probe_groups; give this tracker the same ones.")
        if plain["ledger"]["blocks"] != [block.stop for block in ledger.probes.blocks]:
            raise LPKError("The state was saved under another memory_budget; give this tracker the same one.")
    if tracker._recording is not None:
        tracker._recording.resume(plain["recording"], totals.steps)

    tracker._waiting_state = None
    tracker._passes.clear()
    tracker._settle()
    sandbox.parameters = {name: known[name] for name in snapshots["weights"]}  # any others will join afresh
    tracker._join({})
    tracker._snapshots.restore(snapshots)
    totals.reserve(tracker._totals.samples)
    tracker._totals, tracker._fingerprint, tracker._reader.started = totals, plain["weights"], set(plain["started"])
    if ledger is not None and plain["ledger"] is not None:
        found = {
            key: copied(value, sandbox.device if key == "device" else "cpu") for key, value in plain["ledger"].items()
        }
        ledger.restore(found, snapshots["weights"])


def _require_same_settings(tracker: "Tracker", state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise LPKError("This is not the state of a Tracker; pass what tracker.state_dict() returned.")
    if state["version"] > VERSION:
        raise LPKError(f"The state has format version {state['version']}; this lpk reads up to {VERSION}. Upgrade lpk.")
    for name, value in _settings(tracker).items():
        if state["settings"][name] != value:
            raise LPKError(
                f"The state was saved with {name}={state['settings'][name]!r}, and this tracker has {name}={value!r}. "
                "Resume with the same settings."
            )
