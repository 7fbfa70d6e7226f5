"""Hooking one of the user's backward passes, and what it brings for each batch: shares and output gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk import _torch
from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.forms.terms import Term, with_term
from lpk._gradients.general import one_by_one
from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.layouts import Rows
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.self_check import CallGradient
from lpk._gradients.tracing.calls import LayerCall, copying
from lpk._interrupts import interruptible
from lpk._isolation.borrowing import borrowed
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._tapes.cache import Tapes
from lpk._torch.precision import Precision
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.fused_head import head_calls, parameters_after
from lpk._tracking.capture.own_loss import own_loss
from lpk._tracking.capture.row_finder import Origins, RowFinder
from lpk._tracking.capture.steady_loss import SteadyLoss
from lpk._tracking.capture.tags import Tag
from lpk._tracking.capture.token_shares import TokenShares
from lpk._tracking.checks.audit import UsedCall, audit
from lpk._tracking.checks.loss_weights import LossWeights, weights_at_outputs
from lpk._tracking.checks.running_sums import running_sum_errors
from lpk._tracking.faults import COUPLED, LOST_ROWS, NO_CALL

# An output, and what is to be done with the gradient that arrives there.
Hook = tuple[TracedOutput, Callable[[Tensor], None]]


@dataclass(eq=False)
class _GeneralOutput:
    """An output from which the general path pulls rows back to the parameters.

    `pulled_back` is the part of its gradient that came through later outputs, and so has been dealt with.
    """

    edge: GradientEdge
    rows: Rows
    pulled_back: Tensor | None = None


@dataclass
class BatchGradients:
    """What one backward pass brings for one batch: each parameter's shares in `terms`, and their route in `paths`.

    `general` names the parameters that this pass's calls cannot account for. `lost_rows` says that some gradient has
    found no owner. `used` has the calls that gave shares, if the step is to be audited. `tokens` gets the same shares
    as `terms`, if they are to be split by position. `epsilon` is the coarsest rounding met, as under autocast.
    `in_head` names the parameters that the pass used after the last outputs which it has in common with `loss_fn`;
    if there are any, `seen` has the keys of its calls.
    """

    batch: TrainingBatch
    model: TrackedModel
    finder: RowFinder
    tapes: Tapes
    inputs: set[int] | None
    general: set[str]
    used: list[UsedCall] | None
    tokens: TokenShares | None
    in_head: set[str]
    seen: set[OutputKey] = field(default_factory=set)
    terms: dict[str, list[Term]] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    at_outputs: dict[TracedOutput, Tensor] = field(default_factory=dict)
    epsilon: float = 0.0
    lost_rows: bool = False
    sum_errors: list[tuple[str, Tensor]] = field(default_factory=list)  # from `running_sum_errors`
    _kinds_of_call: set[Any] = field(default_factory=set)  # those whose rounding is in `epsilon`

    def hooks(self, origins: Origins) -> Iterator[Hook]:
        """Find the rows of each output in `origins`, and yield what is to be done with the gradient there."""
        calls = {o: call for o, call in origins.items() if type(call) is LayerCall and 0 not in o.shape}
        if self.in_head:
            self.seen.update(output.key for output in calls)
        for output, rows in self.finder.rows(calls).items():
            if rows is not None and calls[output].can_run_again:
                yield output, partial(self._add_call, output, calls[output], rows)
            elif self.finder.leads_to_outputs(output):
                self.general.update(output.key.parameters)
            else:
                self.lost_rows |= self.finder.is_in_own_loss(output)
        returned = {output: call for output, call in origins.items() if type(call) is not LayerCall}
        for output in returned.keys() & self.finder.own_loss.rows:
            yield output, partial(self._add_output, output)
        if self.general:
            yield from self._general_hooks(returned)

    def _general_hooks(self, returned: Origins) -> Iterator[Hook]:
        own_rows, earlier = self.finder.own_loss.rows, list[_GeneralOutput]()
        needed = {o: call for o, call in returned.items() if o in own_rows or not self.finder.leads_to_outputs(o)}
        all_rows = self.finder.rows(needed)
        for output, rows in sorted(all_rows.items(), key=lambda found: _torch.edge_order(found[0].edge)):
            if rows is None:
                self.lost_rows |= output in own_rows
            elif all(other.edge[:2] != output.edge[:2] for other in earlier):
                general = _GeneralOutput(output.edge, rows)
                yield output, partial(self._add_general, general, list(earlier))
                earlier.append(general)

    def _is_wanted(self, name: str) -> bool:
        return self.inputs is None or id(self.model.parameters[name]) in self.inputs

    def _add(self, name: str, term: Term, by_rule: bool) -> None:
        if self.tokens is not None and not by_rule:
            self.tokens.add_unplaced(name, term)
        self.terms[name] = with_term(self.terms.get(name, []), term)
        self.paths[name] = "fast" if by_rule and self.paths.get(name, "fast") == "fast" else "general"

    def _add_call(self, output: TracedOutput, call: LayerCall, rows: Rows, grad: Tensor) -> None:
        """Add the shares of a call's parameters, from the `grad` at its `output`. This is where layer rules run."""
        self._add_shares((call, output.key.place, grad, rows), self.model, self.general)
        if self.used is not None:
            self.used.append((output, call, rows))

    def add_head(self, weights: Tensor) -> None:
        """Add the shares of a head that the loop fused with its loss, given the `weights` that it gave the samples."""
        model, calls = head_calls(self.finder.live, weights, self.seen)
        skip, self.in_head = model.parameters.keys() - self.in_head, set()  # after Ctrl-C, it must not be added again
        for arrived in calls:
            self._add_shares(arrived, model, skip)

    def _add_shares(self, arrived: CallGradient, model: TrackedModel, skip: set[str]) -> None:
        call, place, grad, rows = arrived
        if (kind := (call.function, call.autocast, grad.dtype)) not in self._kinds_of_call:
            self._kinds_of_call.add(kind)
            rounding = Precision.of(grad.device).rounding_in_training(grad.dtype, call.operation)
            # Under autocast, its gradient has been through later calls, also if it is in float32 itself.
            self.epsilon = max(self.epsilon, rounding, torch.finfo(call.autocast or grad.dtype).eps)
        self.lost_rows |= rows.leaves_out(grad)
        rerun = self.batch.choices.rerun
        shares = call.shares(place, grad, rows, model, skip, rerun, self.tapes)
        shares = shares if self.inputs is None else [share for share in shares if self._is_wanted(share[0])]
        for share in shares:
            self._add(*share)
        errors = running_sum_errors(call, grad, rows, model, self.general | rerun)
        self.sum_errors += [(name, error) for name, error in errors if self._is_wanted(name)]
        if self.tokens is not None:
            by_rules = [(name, term) for name, term, by_rule in shares if by_rule]
            self.tokens.add_call(call, grad, rows, by_rules, copying([grad, *call.borrowed]))

    def _add_output(self, output: TracedOutput, grad: Tensor) -> None:
        self.at_outputs[output] = grad.clone()

    def _add_general(self, output: _GeneralOutput, earlier: list[_GeneralOutput], grad: Tensor) -> None:
        """Add the shares of the `general` parameters, by one backward pass through the live graph for each sample."""
        if output.pulled_back is not None:
            grad = grad - output.pulled_back.reshape(grad.shape)
        parameters = {n: p for n, p in self.model.parameters.items() if n in self.general and p.requires_grad}
        inputs: dict[Any, Any] = parameters | {other: other.edge for other in earlier}

        def part(sample: int) -> tuple[GradientEdge, Tensor]:
            return output.edge, output.rows.only(grad, sample).reshape(_torch.edge_shape(output.edge))

        try:
            with borrowed(self.model), interruptible():
                found = one_by_one(inputs, part, output.rows.size)
        except RuntimeError as error:  # a graph that allows one pass only
            if is_out_of_memory(error):
                raise
            self.lost_rows = True
            return
        for key, term in found.items():
            if isinstance(key, str):
                if self._is_wanted(key):
                    self._add(key, term.map(output.rows.spread), by_rule=False)
            else:
                key.pulled_back = term.total() if key.pulled_back is None else key.pulled_back + term.total()

    def audit(self, room: int) -> list[str] | None:
        """The parameters that fail an audit. None if the step is not to be audited, or its pass cannot be repeated."""
        if not (used := self.used):
            return None
        # Where a parameter reached its call through other operations, those have now been freed with the graph.
        derived = [source for _, call, _ in used for source in call.sources.values() if not source.is_parameter]
        skip = self.general | {name for source in derived for name in source.names if self.paths.get(name) != "fast"}
        # A second pass may scale a weight by another factor: spectral norm refines its own at each pass.
        skip |= {name for source in derived if source.scaling for name in source.names}
        skip |= {name for name, _ in self.sum_errors}  # autograd's sum is no standard for these
        return self.finder.in_second_pass(lambda second: audit(second, self.model, used, skip, self.epsilon, room))


@dataclass(eq=False)
class BackwardPass:
    """One call of `backward()` by the user, with what it has brought so far for each of its `batches`.

    `inputs` has the `id`s of the tensors that it was limited to, if it was. `audited`, `by_token` and `steady_loss` are
    for the loop to set. `last` is the batch that the pass last reached, and `mistake` is raised at the pass's end.
    """

    inputs: set[int] | None
    audited: bool = False
    by_token: bool = False
    steady_loss: SteadyLoss | None = None
    batches: dict[TrainingBatch, BatchGradients] = field(default_factory=dict)
    last: TrainingBatch | None = None
    mistake: LPKError | None = None

    def hooks(
        self, sandbox: Sandbox, tapes: Tapes, graph: Graph, tags: Mapping[TracedOutput, Tag]
    ) -> list[tuple[TrainingBatch, Hook]]:
        """The hooks for the `tags` in the pass's `graph`, or in a reentrant checkpoint's. Raises a mistake in use."""
        by_batch: dict[TrainingBatch, dict[TracedOutput, Any]] = defaultdict(dict)
        for output, tag in tags.items():
            if isinstance(tag.batch, LPKError):
                raise tag.batch
            by_batch[tag.batch][output] = tag.origin
        hooks, steady = [], self.steady_loss
        for batch, origins in by_batch.items():
            if batch not in self.batches:
                finder = RowFinder(sandbox, batch, graph, origins, steady.own_loss if steady else own_loss)
                general, tokens = set(batch.choices.general), TokenShares(sandbox.model) if self.by_token else None
                live = finder.live
                in_head = parameters_after(live.outputs, graph, sandbox.model) if live.lacks_head else set()
                used: list[UsedCall] | None = [] if self.audited else None
                self.batches[batch] = BatchGradients(
                    batch, sandbox.model, finder, tapes, self.inputs, general, used, tokens, in_head
                )
            hooks += [(batch, hook) for hook in self.batches[batch].hooks(origins)]
        return hooks

    def loss_weights(self, found: BatchGradients) -> tuple[LossWeights | None, bool]:
        """The weights that this pass gave a batch's samples at its outputs, and whether a tape had gone stale."""
        finder, epsilon = found.finder, max(found.epsilon, found.batch.choices.epsilon)
        if self.steady_loss is None:
            return weights_at_outputs(finder.own_loss, found.at_outputs), False
        return self.steady_loss.weights(finder.live, finder.own_loss, found.at_outputs, epsilon, self.audited)

    def why_no_shares(self, current: TrainingBatch | None) -> str:
        """The message for a step that follows this pass and has no shares. `current` is the batch last run forward."""
        if current is not None and current.choices.coupled:
            return COUPLED
        return LOST_ROWS if self.batches else NO_CALL
