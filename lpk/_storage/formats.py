"""The names under which records are stored, and the migrations from older format versions.

Classes and their fields may be renamed freely: a class says which record it is, and its fields are matched with the
stored ones by position. Changing this table changes the format; see docs/formats.md.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from lpk._errors import LPKError

VERSION = 5
TYPE = "@type"

RECORDS = {
    # A run, and a search.
    "Run": (
        "initial_loss final_loss contributions other unattributed kernel self_influence times_seen history "
        "fingerprints _details"
    ),
    "History": "time loss predicted_loss complexity rkhs_norm kernel",
    "Details": (
        "method quadrature rtol epsilon notes stopped loss_range quadrature_error output_influence recording_stopped "
        "audits parts part_of tokens whole_change source loss_sums early_credit"
    ),
    "Source": "rows total probes names labels label_check",
    "LabelCheck": "rows scores labels suggestions names method",
    "EarlyCredit": "steps samples total parts",
    "Audits": "steps failed_step failed_parameter",
    "Tokens": "credit marks unplaced lengths parameters",
    "Score": "loss complexity parameters diverged baseline",
    # A recording.
    "Witness": "module args kwargs outputs",
    "Step": "summary changes shares factors gradients preconditioner momentum_found samples",
    "Summary": "ids self_influence output_influence time length energy loss_range notes audit losses",
    "Changes": "weights buffers joined edited",
    "Shares": "ids gradients positions marks",
    "Gradients": "size terms",
    "Dense": "values",
    "Factors": "left right height",
    "RowScaled": "scales matrix",
    "Stack": "slices",
    "Preconditioner": "updates carries matrix",
    "Update": "lr carry gain of_momentum of_gradient weight_decay shrink maximize",
    "Matrix": "values sizes",
    "Sides": "by_name",
    "Side": "values on_left rounding",
    "BatchStep": (
        "passes penalty scale clips groups stepped with_gradient gradient_digest move_digest epsilon samples "
        "buffer_digests number exact_on"
    ),
    "Pass": "batch ids weights random_state module_states in_eval numbers autocast rank losses",
    "Clip": "names limit order",
    "Checkpoint": "weights buffers states",
    "Addition": "parts switches weights buffers",
    # A tracker's state.
    "Snapshot": "weights buffers joined",
    "Totals": (
        "samples steps per_sample rows outputs_seen loss_range notes stopped recording_stopped audits losses_seen"
    ),
    "Ledger": "initial current predicted credits terms rows steps nodes_left early_credit",
    "Credits": "split total parts tokens",
    "Split": "patterns part_of parts",
    "Table": "values",
    "TokenTable": "packed",
    "WaitingStep": "preconditioner factors blocks",
    # An index, scores and effects.
    "IndexDescription": (
        "token samples shard_size batch_size width seed widened parameters checkpoints found_in digests frozen "
        "first_digest"
    ),
    "Shard": "digest vectors losses norms",
    "Inverse": "root eigenvalues damping",
    "Query": "by top samples checkpoints final",
    "EffectsCheck": (
        "passed correlation correlation_interval slope slope_interval chaotic cause predicted retrained drift "
        "subset_size"
    ),
    # Only sent between ranks, and so free to change.
    "Evaluation": "losses gradients",
    "Integral": "mean movement nodes mismatched",
    "SampledRun": (
        "method fingerprints samples time losses loss_range approximations by_interval kernels energies without_u1"
    ),
}


def require_readable(file: object, version: int) -> None:
    if version > VERSION:
        raise LPKError(f"{file} has format version {version}, and this lpk reads up to {VERSION}. Upgrade lpk.")


def migrated(kind: str, version: int, content: Any) -> Any:
    """Plain `content` that was stored at an older `version`, as this version would have stored it."""
    for older in range(version, VERSION):
        content = _MIGRATIONS[older].get(kind, lambda unchanged: unchanged)(content)
    return content


# Below, a function whose name ends in a number takes the plain content of that version to the next.
_NEW_IN_2 = {
    "recording_stopped": None,
    "audits": {TYPE: "Audits", "steps": 0, "failed_step": None, "failed_parameter": None},
}


def _with_details(new: dict[str, Any], run: Any) -> Any:
    return run | {"_details": run["_details"] | new}


def _preconditioner_1(updates: dict[str, Any], matrix: Any) -> dict[str, Any]:
    carries = {name: update["carry"] for name, update in updates.items() if update["carry"]}
    return {TYPE: "Preconditioner", "updates": updates, "carries": carries, "matrix": matrix}


def _step_1(content: Any) -> Any:
    step = dict(content["step"], shares=content["shares"], samples=content["samples"])
    step["preconditioner"] = _preconditioner_1(step.pop("updates"), step.pop("matrix"))
    step["summary"] = step["summary"] | {"audit": None}
    step["momentum_found"] = step.pop("earlier_momentum")
    return step


def _window_item_1(item: Any) -> Any:
    if item[TYPE] != "Entry":
        return item
    preconditioner = _preconditioner_1(item["updates"], None)
    return {TYPE: "WaitingStep", "preconditioner": preconditioner, "factors": item["factors"], "blocks": item["blocks"]}


def _rank_1(rank: Any) -> Any:
    def table(values: torch.Tensor) -> dict[str, Any]:
        return {TYPE: "Table", "values": values}

    totals, old, probes, momenta = rank["totals"], rank["ledger"], None, {}
    changed = {"per_sample": table(totals["per_sample"]), "rows": totals["rows"].cumsum(0), **_NEW_IN_2}
    if old is not None:
        window, momenta = old["device"]["window"], old["device"]["momenta"]
        halves = [
            {"items": list(map(_window_item_1, items)), "starts": list(accumulate([0, *(b - a for a, b in spans)]))}
            for items, spans in zip(window["shelves"], window["spans"], strict=True)
        ]
        probes = {
            "ledger": old["books"] | {TYPE: "Ledger", "credits": table(old["books"]["credits"])},
            "kernel": old["kernel"],
            "fingerprint": old["probes"],
            "blocks": old["blocks"],
            "window": {"halves": halves, "decay": {name: decay for name, decay in window["decay"].items() if decay}},
        }
    accounts = {
        "totals": totals | changed,
        "fingerprint": rank["weights"],
        "snapshot": {TYPE: "Snapshot", **rank["snapshots"]},
        "momenta": momenta,
        "probes": probes,
    }
    return {"accounts": accounts, "recording": rank["recording"]}


def _search_2(search: Any) -> Any:
    scores = [[name, score | {"baseline": None}] for name, score in search["scores"]]
    return {"settings": search["settings"] | {"complexity": "path"}, "scores": scores}


def _item_2(item: Any) -> Any:
    return item | {"positions": None, "marks": None} if item[TYPE] == "Shares" else item


def _step_2(step: Any) -> Any:
    return step | {"shares": list(map(_item_2, step["shares"]))}


def _rank_2(rank: Any) -> Any:
    """A rank's state from version 2, whose credits are not split by parameter and stay so."""
    if (probes := rank["accounts"]["probes"]) is None:
        return rank
    split = {TYPE: "Split", "patterns": {}, "part_of": {}, "parts": []}
    credits = {TYPE: "Credits", "split": split, "total": probes["ledger"]["credits"], "parts": {}, "tokens": None}
    halves = [half | {"items": list(map(_item_2, half["items"]))} for half in probes["window"]["halves"]]
    probes = probes | {
        "ledger": probes["ledger"] | {"credits": credits},
        "window": probes["window"] | {"halves": halves},
    }
    return rank | {"accounts": rank["accounts"] | {"probes": probes}}


def _run_4(run: Any) -> Any:
    source = run["_details"]["source"] and run["_details"]["source"] | {"label_check": None}
    return _with_details({"source": source, "loss_sums": None, "early_credit": None}, run)


def _step_4(step: Any) -> Any:
    return step | {"summary": step["summary"] | {"losses": None}}


def _batch_step_4(step: Any) -> Any:
    passes = [one | {"losses": None} for one in step["passes"]]
    return step | {"passes": passes, "buffer_digests": {}, "number": 0, "exact_on": None}


def _rank_4(rank: Any) -> Any:
    totals, probes = rank["accounts"]["totals"], rank["accounts"]["probes"]
    per_sample = {TYPE: "Table", "values": torch.nn.functional.pad(totals["per_sample"]["values"], (0, 6))}
    accounts = rank["accounts"] | {
        "totals": totals | {"per_sample": per_sample, "losses_seen": False},
        "probes": probes and probes | {"ledger": probes["ledger"] | {"early_credit": None}},
        "widened": False,
    }
    return {"accounts": accounts, "recording": rank["recording"] and [rank["recording"], None], "beside": None}


# From each version to the next, by the kind of content. A kind that is left out did not change.
_MIGRATIONS: dict[int, dict[str, Callable[[Any], Any]]] = {
    1: {"run": partial(_with_details, _NEW_IN_2), "step": _step_1, "rank state": _rank_1},
    2: {
        "run": partial(_with_details, dict.fromkeys(("parts", "part_of", "tokens", "whole_change"))),
        "recording": lambda start: start | {"tokens": False},
        "step": _step_2,
        "rank state": _rank_2,
        "search": _search_2,
    },
    3: {"run": partial(_with_details, {"source": None}), "recording": lambda start: start | {"record_as": "shares"}},
    4: {
        "run": _run_4,
        "recording": lambda start: start | {"file_per_step": True, "floats": []},
        "step": _step_4,
        "batch step": _batch_step_4,
        "rank state": _rank_4,
    },
}
