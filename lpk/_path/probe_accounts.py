"""The probes' side of the accounts, and how a step is booked to it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lpk._data.batches import tensors
from lpk._data.sequences import sequence_marks
from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.forms.gradients import dots
from lpk._isolation.model import TrackedModel
from lpk._isolation.values import ModelValues
from lpk._memory import ResourceUse, require_memory
from lpk._path.ledger.credits import Credits
from lpk._path.ledger.ledger import Ledger
from lpk._path.ledger.split import PartSplit
from lpk._path.momentum.momenta import ByCause
from lpk._path.momentum.sweep import WaitingStep, sweep
from lpk._path.momentum.window import MomentumWindow
from lpk._path.options import LedgerOptions
from lpk._path.quadrature.integrator import Integrator
from lpk._path.quadrature.path_kernel import PathKernel
from lpk._path.step_record import ModelSnapshot, StepRecord
from lpk._ranks import Ranks
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.sample_set import SampleSet
from lpk._storage.entries import Reader
from lpk._tapes.cache import agree
from lpk._weights import Weights, rounding_tolerance


@dataclass(frozen=True)
class ProbeAccounts:
    """All of the accounts that needs probes. It never changes: booking a step returns new accounts."""

    probes: SampleSet
    fingerprint: str
    integrator: Integrator
    point: GradientsAtWeights  # where the last step ended
    ledger: Ledger
    kernel: PathKernel | None
    window: MomentumWindow
    mismatched: bool = False  # whether the gradient has been seen not to be the loss's derivative
    jumped: bool = False  # whether parameters that joined or were edited in the last step changed the losses
    replays: int = 0  # of the probes' tapes, when they were last compared with the model
    was_stale: bool = False  # whether they have ever differed from it
    outdated: bool = False  # whether the model has been found to give other losses than it did at the last step

    @staticmethod
    def opened(probes: SampleSet, start: ModelValues, options: LedgerOptions, ranks: Ranks) -> "ProbeAccounts":
        kernel = None if options.kernel == "none" else PathKernel.opened(probes.size, options.kernel == "history")
        split, integrator = PartSplit.chosen(options.parts, probes, start), Integrator(probes, options, ranks)
        ledger = Ledger.opened(probes.losses(start), len(probes.blocks), split, options.tokens)
        window = MomentumWindow.empty(probes, options)
        return ProbeAccounts(probes, probes.fingerprint(), integrator, integrator.point(start), ledger, kernel, window)

    def _with_credits(self, credits: Credits) -> "ProbeAccounts":
        return replace(self, ledger=replace(self.ledger, credits=credits))

    def covering(self, model: TrackedModel) -> "ProbeAccounts":
        """The accounts with a part for each parameter of `model`, which is to track more of them."""
        credits = self.ledger.credits
        return self._with_credits(credits.with_split(credits.split.covering(model)))

    def reserving(self, samples: int, steps: int) -> "ProbeAccounts":
        """The accounts with room for so many samples in all. Refuses those, or `steps` more, if they cannot fit."""
        credits = self.ledger.credits
        require_memory(
            16 * samples * self.probes.size * (1 + len(credits.parts)),
            f"The contributions of {samples} samples to {self.probes.size} probes",
            "Pass fewer probes, or group them with probe_groups.",
        )
        if credits.tokens is not None and not self.ledger.steps:  # the probes are all there is to go by
            self.require_token_memory(samples, max(sequence_marks(batch).shape[1] for batch in self.probes.batches))
        if self.kernel is not None:
            self.kernel.require_memory(steps)
        return self._with_credits(credits.grown(samples))

    def require_token_memory(self, samples: int, length: int) -> None:
        require_memory(
            16 * samples * length * (self.probes.size + 1),
            f"With tokens=True, the contributions of {samples} samples of {length} tokens to {self.probes.size} probes",
            "Pass fewer probes, or group them with probe_groups; or record the run and replay it for a few at a time.",
        )

    def after(self, step: StepRecord, delta: Weights, others: ByCause, steps_left: float) -> "ProbeAccounts":
        """Book a step that moved the weights by `delta`, of which `others` is not the samples'. Raises NotFinite."""
        integral = self.integrator.integrate(self.point, step.changes, delta, self.ledger, self.mismatched)
        max_elements = self.probes.engine.max_elements
        by_block = [dots([(mean, move) for move in others.values()], max_elements) for mean in integral.means if others]
        amounts = dict(zip(others, map(torch.cat, zip(*by_block, strict=True)), strict=True))
        explained = integral.movement - amounts.get("unattributed", 0.0) + integral.jumps.get("buffers", 0.0)
        amounts |= {cause: jump + amounts.get(cause, 0.0) for cause, jump in integral.jumps.items()}
        losses, jump = integral.end.losses(), integral.jumps.get("unattributed")
        ledger = self.ledger.after(losses, explained, amounts | {"quadrature": integral.error})

        waiting = WaitingStep(step.preconditioner, step.factors, len(integral.means), integral.means, step.shares)
        window, credits = self.window, ledger.credits
        if step.preconditioner.carries:
            window = window.plus(waiting, steps_left)
        else:  # all that the step will ever do, it has done
            credits = credits.draft(step.summary.ids)
            sweep(lambda: [waiting], self.probes, credits)
        return replace(
            self,
            point=integral.end,
            ledger=replace(ledger, credits=credits, nodes_left=integral.nodes_left),
            kernel=self.kernel and self.kernel.after(integral.nodes, step.preconditioner),
            window=window,
            mismatched=integral.mismatched,
            outdated=False,
            jumped=jump is not None and bool(jump.norm() > rounding_tolerance(self.probes.epsilon) * losses.norm()),
        )

    def confirmed(self, may_have_changed: bool) -> "ProbeAccounts":
        """The accounts with the last step's end measured without tapes, since a stale tape would agree with itself.

        If the model `may_have_changed` since that step, a difference is booked only if the tapes still make it.
        """
        if (tapes := self.probes.tapes) is None or tapes.replays == self.replays or not self.ledger.steps:
            return self
        measured = GradientsAtWeights(self.probes.untaped(), self.point.values, self.probes.engine.budget.point())
        try:
            is_same = _agree(self.point, measured)
            is_outdated = not is_same and may_have_changed and _agree(self.integrator.point(measured.values), measured)
        except Exception as error:
            if not may_have_changed or is_out_of_memory(error):
                raise
            is_same, is_outdated = False, True  # as after a cast or a move of the model
        if is_outdated:
            return replace(self, replays=tapes.replays, outdated=True)
        if is_same:
            return replace(self, ledger=self.ledger.after_jump("quadrature", measured.losses()), replays=tapes.replays)
        tapes.stop()
        ledger = self.ledger.after_jump("unattributed", measured.losses())
        return replace(self, point=measured, ledger=ledger, replays=tapes.replays, was_stale=True)

    def after_drift(self, real: ModelSnapshot) -> "ProbeAccounts":
        """The accounts at the `real` values of a model that had drifted from them."""
        values = self.point.values
        point = self.integrator.point(ModelValues(values.weights | real.weights, values.buffers | real.buffers))
        return replace(self, point=point, ledger=self.ledger.after_jump("drift", point.losses()))

    def uses(self, samples: int) -> list[ResourceUse]:
        size, window, budget = self.probes.size, self.window, self.probes.engine.budget
        result = 16 * samples * size * (1 + len(self.ledger.credits.parts)) + 24 * size**2 * (self.kernel is not None)
        gradients = budget.probes(self.point.bytes_of_all()) + min(budget.work, self.probes.most_bytes)  # and a pass
        sandbox = self.probes.engine.sandbox
        fewer = "pass fewer probes, or group them with probe_groups"
        shorter = f"{fewer}, or use less momentum; a lower memory_budget moves them to spill_dir"
        return [
            ResourceUse("frozen weights in float32", "lower memory_budget", sandbox.widens * sandbox.bytes_to_widen()),
            ResourceUse("the result", fewer, result),
            ResourceUse("the probes' gradients", f"{fewer}, or lower memory_budget", gradients),
            ResourceUse("the steps that wait for the momentum sweep", shorter, *window.expected or ()),
        ]

    def trim(self) -> None:
        self.integrator.trim()
        self.window.trim()
        if self.probes.tapes is not None:
            self.probes.tapes.release()

    def with_window_turned(self) -> "ProbeAccounts":
        """The accounts with the window's older half credited and dropped."""
        credits, window = self.ledger.credits, self.window
        if window.older:
            credits = credits.draft(torch.cat([own.ids for step in window.older.latest_first() for own in step.shares]))
            sweep(lambda: window.latest_first(newer_shares=False), self.probes, credits)
        return replace(self._with_credits(credits), window=window.turned())

    def credits_so_far(self, samples: int) -> Credits:
        """A copy of the credits, in which the steps in the window are credited for their effect so far."""
        credits = self.ledger.credits.copy(samples)
        if self.window.older or self.window.newer:
            sweep(self.window.latest_first, self.probes, credits)
        return credits

    def with_early_credit(self, samples: int) -> "ProbeAccounts":
        """The accounts with the credits so far kept apart too, as the run's `EarlyCredit`."""
        early = self.credits_so_far(samples).as_early(self.ledger.steps)
        return replace(self, ledger=replace(self.ledger, early_credit=early))

    def without_window(self, credits: Credits, options: LedgerOptions) -> "ProbeAccounts":
        """The accounts with the `credits` from `credits_so_far`. The window's steps will get no more."""
        return replace(self._with_credits(credits), window=MomentumWindow.empty(self.probes, options))

    def waiting_values(self) -> Iterator[Any]:
        """What `without_window` loses, as values that are small enough to be stored and read one at a time."""
        window = self.window.state()
        starts = [half["starts"] for half in window["halves"]]
        yield {"credits": self.ledger.credits, "starts": starts, "decay": window["decay"]}
        yield from (item for half in window["halves"] for item in half["items"])

    def with_waiting_values(self, readers: Sequence[Reader]) -> "ProbeAccounts":
        """These accounts from `without_window`, made whole again by `readers` of the `waiting_values`."""
        first, items, device = readers[0]("cpu"), iter(readers[1:]), self.probes.engine.model.device
        halves = [{"items": itertools.islice(items, starts[-1]), "starts": starts} for starts in first["starts"]]
        window = self.window.restored({"halves": halves, "decay": first["decay"]}, lambda read: read(device))
        return replace(self._with_credits(first["credits"]), window=window)

    def state(self) -> dict[str, Any]:
        """What `restored` needs. The kernel must be settled."""
        return {
            "ledger": self.ledger,
            "kernel": self.kernel and [self.kernel.total, self.kernel.history],
            "fingerprint": self.fingerprint,
            "blocks": [block.stop for block in self.probes.blocks],
            "window": self.window.state(),
        }

    def restored(
        self, state: dict[str, Any], values: ModelValues, options: LedgerOptions, build: Callable[..., Any]
    ) -> "ProbeAccounts":
        """The accounts in the plain form of a `state()`. `build(plain, device)` makes a record from its own."""
        if state["fingerprint"] != self.fingerprint:
            raise LPKError("The state was saved with other probes or probe_groups; give this tracker the same ones.")
        if state["blocks"] != [block.stop for block in self.probes.blocks]:
            raise LPKError("The state was saved under another memory_budget; give this tracker the same one.")
        total, history = build(state["kernel"], "cpu") or (None, None)
        device, window = self.probes.engine.model.device, MomentumWindow.empty(self.probes, options)
        return replace(
            self,
            point=self.integrator.point(values),
            replays=self.probes.tapes.replays if self.probes.tapes else 0,
            was_stale=False,
            outdated=False,
            ledger=build(state["ledger"], "cpu"),
            kernel=None if total is None else PathKernel(total, None if history is None else tuple(history)),
            window=window.restored(state["window"], lambda item: build(item, device)),
        )


def _agree(a: GradientsAtWeights, b: GradientsAtWeights) -> bool:
    """Whether two evaluations at the same weights have the same losses and gradients, within rounding."""
    epsilon, blocks = a.samples.epsilon, range(len(a.samples.blocks))
    both = ((tensors(a.evaluate(block)), tensors(b.evaluate(block))) for block in blocks)
    return all(agree(*pair, epsilon) for pair in both) and agree([a.losses()], [b.losses()], epsilon)
