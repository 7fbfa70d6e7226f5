"""Which part of the contributions each parameter belongs to."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lpk._errors import LPKError
from lpk._isolation.model import TrackedModel
from lpk._isolation.values import ModelValues
from lpk._run.figures import OUTPUT, REST
from lpk._samples.output_layer import output_parameters
from lpk._samples.sample_set import SampleSet
from lpk._storage.plain import stored_as
from lpk._weights import Metric

Parts = Mapping[str, Sequence[str] | str]
Patterns = dict[str, list[str]]


@stored_as("Split")
@dataclass(frozen=True)
class PartSplit:
    """The division of the tracked parameters into parts, by patterns for their names."""

    patterns: Patterns
    part_of: dict[str, str]  # for each tracked parameter
    parts: list[str]  # those that have a table of their own: all but the rest

    @staticmethod
    def chosen(patterns: Patterns | None, probes: SampleSet, at: ModelValues) -> "PartSplit":
        """Split by the user's `patterns`, or else into the output layer, once that is tracked, and the rest."""
        engine = probes.engine
        if patterns is not None:
            return PartSplit(patterns, {}, [part for part in patterns if part != REST]).covering(engine.model)
        output = output_parameters(engine.sandbox, probes.batches, at)
        return PartSplit({OUTPUT: list(map(glob.escape, output))}, {}, []).covering(engine.model)

    def covering(self, model: TrackedModel) -> "PartSplit":
        """The split of all that `model` tracks. A parameter goes to the first part that matches any of its names."""
        names = _names(model)
        part_of = {
            name: next((part for part, own in self.patterns.items() if _match(names[id(parameter)], own)), REST)
            for name, parameter in model.parameters.items()
        }
        parts = dict.fromkeys([*self.parts, *part_of.values()])
        return PartSplit(self.patterns, part_of, [part for part in parts if part != REST])

    def metrics(self, metric: Metric) -> dict[str, Metric]:
        """For each part, `metric` on that part's parameters alone."""
        found: dict[str, dict] = {part: {} for part in (*self.parts, REST)}
        for name, weight in metric.items():
            found[self.part_of.get(name, REST)][name] = weight
        return dict(found)


NO_SPLIT = PartSplit({}, {}, [])


def checked_patterns(parts: Parts | None, model: TrackedModel) -> Patterns | None:
    """The user's `parts` as lists of patterns. Refuses a pattern that matches no parameter."""
    if parts is None:
        return None
    example = 'such as {"head": ["fc.*"]}'
    if not isinstance(parts, Mapping):
        raise LPKError(f"parts is a {type(parts).__name__}; pass a dict of patterns for parameter names, {example}.")
    names = [name for aliases in _names(model).values() for name in aliases]
    patterns: Patterns = {}
    for part, given in parts.items():
        own = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not own or not all(isinstance(text, str) for text in (part, *own)) or part.startswith("@"):
            raise LPKError(f"parts[{part!r}] cannot be used; give each part a name and some patterns, {example}.")
        patterns[part] = list(map(str, own))
        if unmatched := [pattern for pattern in patterns[part] if not _match(names, [pattern])]:
            raise LPKError(
                f"The pattern {unmatched[0]!r} of part {part!r} matches no parameter. It must match a whole name, such "
                f"as {names[0]!r} or {names[-1]!r}; * stands for any text."
            )
    return patterns


def _names(model: TrackedModel) -> dict[int, list[str]]:
    """The names of each parameter, frozen or not, by its `id`. A tied one has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in (*model.module.named_parameters(remove_duplicate=False), *model.parameters.items()):
        names.setdefault(id(parameter), []).append(name)
    return names


def _match(names: list[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
