"""The answer to a query: an estimated score for each probe and training sample, or for the strongest ones."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lpk._errors import LPKError
from lpk._progress import progress_bar
from lpk._storage import files
from lpk._storage.plain import stored_as
from lpk.removal._check import EffectsCheck, agreement, random_subsets

SIGN = "positive means that the sample helps the probe"


@stored_as("Query")
@dataclass(frozen=True)
class Query:
    """What was asked `by` of an index of so many `samples` and `checkpoints`, and with which `top`.

    `final`, shape (m,), is the probes' measure at the last checkpoint.
    """

    by: str
    top: int | None
    samples: int
    checkpoints: int
    final: Tensor

    @property
    def basis(self) -> str:
        return f"from {self.checkpoints} checkpoint{'s' * (self.checkpoints != 1)}"

    @property
    def caveat(self) -> str:
        return (
            f"These scores are estimates {self.basis}. Their scale is arbitrary, and they do not add up to a change "
            "in loss as a run's contributions do."
        )


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """`values[z, j]` estimates what training sample `samples[z, j]` does for probe z. Positive means that it helps.

    Both have shape (m, n), in the samples' order. With `top=k` they have the k highest and the k lowest, in falling
    order. Values add over samples, and their scale is arbitrary. They are float64 on the CPU.
    """

    values: Tensor
    samples: Tensor
    _query: Query
    _measure: Callable[[nn.Module], Tensor] | None  # the probes' measure under a model; a file does not keep it
    _checks: list[EffectsCheck] = field(default_factory=list)

    @property
    def check(self) -> EffectsCheck | None:
        """What `verify` last found, or None if it has not been called."""
        return self._checks[-1] if self._checks else None

    @torch.inference_mode(False)
    def verify(
        self, retrain: Callable[[Tensor, int], Any], *, subsets: int = 20, fraction: float = 0.5, progress: bool = True
    ) -> EffectsCheck:
        """Drop a random `fraction` of the samples so many times, and compare the scores with real training.

        `retrain(keep, seed)` returns a model trained on the ids in the tensor `keep`; the seeds count from 1. The
        check passes if the rank correlation's interval lies above 0. Print the result.
        """
        query = self._query
        if query.by != "removal":
            raise LPKError('Only scores by="removal" predict retraining; query the index again with that.')
        require_all_samples(self, "verify")
        if self._measure is None:
            raise LPKError(
                "Scores from a file cannot be verified again, since it has no probes. Query the index again."
            )
        if not callable(retrain):
            raise LPKError(f"retrain is a {type(retrain).__name__}; it must be a function of (keep, seed).")
        dropped, changes = random_subsets(torch.arange(query.samples, device="cpu"), subsets, fraction), []
        if len(dropped[0]) == query.samples:
            raise LPKError(f"fraction={fraction} would drop all {query.samples} samples; lower it.")
        for seed, ids in enumerate(progress_bar(progress, "retraining", dropped, unit="subset"), 1):
            keep = torch.ones(query.samples, dtype=torch.bool, device="cpu").index_fill_(0, ids, False).nonzero()[:, 0]
            if not isinstance(model := retrain(keep, seed), nn.Module):
                raise LPKError(f"retrain returned a {type(model).__name__}; it must return the model that it trained.")
            changes.append(self._measure(model) - query.final)
            del model  # before the next is trained
        predicted = torch.stack([self.values[:, ids].sum(1) for ids in dropped])
        self._checks.append(_judged(predicted, torch.stack(changes), len(dropped[0])))
        return self._checks[-1]

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, atomically, for `lpk.load` and `lpk report`. It keeps the last check."""
        samples = None if self._query.top is None else self.samples
        files.write(
            path, "scores", {"values": self.values, "samples": samples, "query": self._query, "check": self.check}
        )

    def __repr__(self) -> str:
        query = self._query
        which = f"{query.samples}" if query.top is None else f"the {query.top} highest and lowest of {query.samples}"
        lines = [f"Scores by {query.by} of {which} samples, on {len(self.values)} probes", f"  values: {SIGN}"]
        unverified = "They are unverified: verify(retrain) tests them against your own training."
        verdict = unverified if self.check is None else str(self.check)
        return "\n".join([*lines, textwrap.fill(query.caveat, 100), *([verdict] if query.by == "removal" else [])])


def query_of(scores: Scores) -> Query:
    return scores._query


def require_all_samples(scores: Scores, asked: str) -> None:
    if (top := query_of(scores).top) is not None:
        raise LPKError(
            f"{asked} needs a score for every sample, and these were kept with top={top}. Query without top; for the "
            "mean of many probes, give them one group in probe_groups."
        )


def read_scores(path: files.PathLike) -> Scores:
    stored = files.read(path, "scores")
    values, samples, query = stored["values"], stored["samples"], stored["query"]
    samples = in_order(len(values), query.samples) if samples is None else samples
    return Scores(values, samples, query, None, [] if stored["check"] is None else [stored["check"]])


def in_order(rows: int, samples: int) -> Tensor:
    """All ids in each of so many `rows`, which share their memory."""
    return torch.arange(samples, device="cpu").expand(rows, -1)


def _judged(predicted: Tensor, retrained: Tensor, subset_size: int) -> EffectsCheck:
    found, cause = agreement(predicted, retrained), None
    if not retrained.isfinite().all():
        cause = "A retrained model's measure is NaN or infinite."
    elif (retrained == retrained[0]).all():
        cause = "Every retrained model gave the same measure. retrain must train a new one on the ids in keep."
    elif found.correlation_interval[0] <= 0:
        cause = (
            "The correlation cannot be told from chance. Verify with more subsets or probes, with a measure that does "
            "not level off, such as a negated margin, or with an index of more checkpoints."
        )
    return EffectsCheck(cause is None, *found, False, cause, predicted, retrained, 0.0, subset_size)
