"""The probes' side of a run: integrating along each step, and booking the result to its causes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, NotFinite, require_choice, require_fraction
from lpk._files import PathLike
from lpk._gradients.gradients import Gradients, Weights
from lpk._gradients.point import Point
from lpk._gradients.samples import Evaluation, Samples
from lpk._memory import require_room
from lpk._path.causes import SAMPLE_CAUSES, Causes, flat, note_stray_movement, times
from lpk._path.path_kernel import PathKernel
from lpk._path.quadrature import NODE_RESERVE, QUADRATURES, Integral, Tolerance, adaptive_rule, fixed_rule, nodes_after
from lpk._path.shelf import Shelf
from lpk._path.step import Shares, Step
from lpk._path.sweep import Entry, Window, signed_factor
from lpk._path.totals import grown
from lpk._plain import stored
from lpk._ranks import Ranks
from lpk._run.run import KERNEL_MODES, OTHER_TERMS

# The part of rtol that momentum has decayed to when the sweep lets go of a step.
_MOMENTUM_SHARE = 0.05


@dataclass(frozen=True)
class Options:
    quadrature: str
    rtol: float
    kernel: str
    spill_dir: PathLike | None

    def __post_init__(self) -> None:
        require_choice("quadrature", self.quadrature, QUADRATURES)
        require_choice("kernel", self.kernel, KERNEL_MODES)
        require_fraction("rtol", self.rtol)
        if self.spill_dir is not None and not Path(self.spill_dir).is_dir():
            raise LPKError(f"spill_dir {self.spill_dir} is not a folder; make it first.")


@stored
@dataclass
class Books:
    """`credits` is the transpose of the contributions, with room for more samples. `terms` are the other entries.

    `rows` holds the measured and the predicted losses after each step, with shape (at least steps, 2, probes).
    """

    initial: Tensor
    current: Tensor
    predicted: Tensor
    credits: Tensor
    terms: dict[str, Tensor]
    rows: Tensor
    steps: int
    nodes_left: list[int]

    @staticmethod
    def opened(initial: Tensor, blocks: int) -> "Books":
        terms = {name: torch.zeros_like(initial) for name in (*OTHER_TERMS, "unattributed", "quadrature")}
        credits, rows = initial.new_zeros(0, len(initial)), initial.new_zeros(0, 2, len(initial))
        return Books(initial, initial, initial, credits, terms, rows, 0, [NODE_RESERVE] * blocks)

    def credit(self, ids: Tensor, probes: slice, amounts: Tensor) -> None:
        self.credits = grown(self.credits, int(ids.max()) + 1)
        self.credits[:, probes].index_add_(0, ids.cpu(), amounts)


class Ledger:
    """Takes the steps of a live run or of a recording. Call it inside `probes.engine.sandbox.isolated()`."""

    def __init__(self, probes: Samples, weights: Weights, buffers: Weights, options: Options, ranks: Ranks) -> None:
        self.probes, self.options, self._engine = probes, options, probes.engine
        self._ranks = ranks if probes.shared else Ranks()
        self._device, size = self._engine.sandbox.device, probes.size
        self.kernel = None
        if options.kernel != "none":
            require_room(24 * size**2, f"The kernel among {size} probes", 'Pass kernel="none", or fewer probes.')
            self.kernel = PathKernel(size, options.kernel == "history")
        self.fingerprint = probes.fingerprint()
        self._point = Point(probes, weights, buffers)
        with self._point.entered():
            self.books = Books.opened(probes.losses(), len(probes.blocks))
        self._causes = Causes()
        budget = self._engine.budget
        self._window = Window(_MOMENTUM_SHARE * options.rtol, budget, options.spill_dir, self._device)
        self._means = Shelf[Gradients](budget // 4, options.spill_dir, self._device)

    def reserve(self, samples: int, steps: int = 0) -> None:
        what = f"The contributions of {samples} samples to {self.probes.size} probes"
        require_room(16 * samples * self.probes.size, what, "Pass fewer probes, or group them with probe_groups.")
        if self.kernel is not None:
            self.kernel.require_room(steps)
        self.books.credits = grown(self.books.credits, samples)

    def add(self, step: Step, shares: Iterable[Shares], delta: Weights | None = None) -> list[str]:
        """Book a step, and return the keys of what was noticed in it. `delta` saves working out the weights' move."""
        changes, books = step.changes, self.books
        start, before, amounts = self._point, books.current, dict[str, Tensor]()
        # What changes at a stroke is measured at fixed weights; the step is then integrated from there.
        for cause, changed, buffers in (
            ("unattributed", changes.edited or changes.joined, start.buffers),
            ("buffers", changes.buffers, start.buffers | changes.buffers),
        ):
            if changed:
                start = self._evaluated(start.weights | changes.joined, buffers)
                amounts[cause], before = start.losses() - before, start.losses()
        end = self._evaluated(changes.weights, start.buffers)
        after = end.losses()
        delta = delta or changes.since(start.weights)
        middle = self._between(start, end, 0.5)
        self._means.clear()
        movement, refined = torch.empty_like(after), False
        for block, integral in enumerate(self._integrals(start, middle, end, delta)):
            self._means.append(integral.mean)
            movement[self.probes.blocks[block]] = integral.movement.cpu()
            books.nodes_left[block] = nodes_after(books.nodes_left[block], integral)
            refined |= integral.nodes > 0
        if not (after + movement).isfinite().all():
            raise NotFinite

        moves = self._causes.moves(step, start.weights)
        notes = note_stray_movement(moves, delta, changes.weights)
        lost = torch.zeros_like(after)
        for cause, move in moves.items():
            if cause not in SAMPLE_CAUSES:
                amount = torch.cat([mean.dot(move, self._engine.room) for mean in self._means])
                lost = amount if cause == "unattributed" else lost
                amounts[cause] = amounts.get(cause, 0.0) + amount
        self._credit(step, shares)
        if self.kernel is not None:
            ends = [(start, 1.0)] if self.options.quadrature == "left" else [(start, 1 / 2), (end, 1 / 2)]
            self.kernel.add([(start, 1 / 6), (middle, 2 / 3), (end, 1 / 6)] if refined else ends, step)

        amounts["quadrature"] = after - before - movement
        books.terms |= {cause: books.terms.get(cause, 0.0) + amount for cause, amount in amounts.items()}
        books.current, books.predicted = after, books.predicted + movement - lost + amounts.get("buffers", 0.0)
        books.rows = grown(books.rows, books.steps + 1)
        books.rows[books.steps] = torch.stack([after, books.predicted])
        books.steps += 1
        self._point = end
        return notes + ["update"] * bool(changes.edited)

    def _evaluated(self, weights: Weights, buffers: Weights) -> Point:
        point = Point(self.probes, weights, buffers)
        if self._ranks.size > 1:
            for block, evaluation in enumerate(self._ranks.map(point.evaluate, len(self.probes.blocks), self._device)):
                point.keep(block, Evaluation(evaluation.losses.cpu(), evaluation.gradients))
        return point

    def _between(self, start: Point, end: Point, fraction: float) -> Point:
        def weights() -> Weights:
            return {name: torch.lerp(start.weights[name], weight, fraction) for name, weight in end.weights.items()}

        return Point(self.probes, weights, start.buffers)

    def _integrals(self, start: Point, middle: Point, end: Point, delta: Weights) -> Iterator[Integral]:
        books, room = self.books, self._engine.room
        after = end.losses()

        def integrate(block: int) -> Integral:
            if self.options.quadrature != "adaptive":
                nodes = [start] if self.options.quadrature == "left" else [start, end]
                return fixed_rule([node.evaluate(block) for node in nodes], delta, room)

            def inside(fraction: float, rows: np.ndarray | None) -> Evaluation:
                if fraction != 0.5:
                    return self._between(start, end, fraction).evaluate(block, rows)
                if self.kernel is None or rows is None:
                    return middle.evaluate(block, rows)
                return middle.evaluate(block).take(rows)  # the kernel needs this node for all probes

            drift, spare = books.terms["quadrature"][self.probes.blocks[block]], books.nodes_left[block]
            tolerance = Tolerance.for_step(
                books.steps + 1, books.initial, after, drift, self.options.rtol, self.probes.epsilon, spare
            )
            return adaptive_rule(start.evaluate(block), end.evaluate(block), inside, delta, tolerance, room)

        return self._ranks.map(integrate, len(self.probes.blocks), self._device)

    def _credit(self, step: Step, shares: Iterable[Shares]) -> None:
        room, blocks = self._engine.room, self.probes.blocks
        if self._window or any(update.carry for update in step.updates.values()):
            self._window.add(Entry(step.updates, step.factors, len(blocks)), self._means, shares)
            if self._window.due(self._causes.momenta.get("older_samples", ())):
                self._window.retire(blocks, room, self.books.credit)
                self._causes.age()
            return
        metric = {
            name: times(
                times(flat(update.lr), times(flat(update.gain), update.of_momentum) + update.of_gradient),
                signed_factor(update, step.factors[name]),
            )
            for name, update in step.updates.items()
            if name in step.factors
        }
        for batch in shares:
            for probes, mean in zip(blocks, self._means, strict=True):
                mean = mean if step.matrix is None else step.matrix.times(mean)
                self.books.credit(batch.ids, probes, batch.gradients.gram(mean, metric, room))

    def settle(self) -> None:
        """Finish all that needs the model."""
        if self.kernel is not None:
            self.kernel.settle()

    def contributions(self, samples: int) -> Tensor:
        """Shape (probes, samples), with the steps in the window credited for their effect so far."""
        total = self.books.credits.new_zeros(self.probes.size, samples)
        total[:, : len(self.books.credits)] = self.books.credits[:samples].T

        def credit(ids: Tensor, probes: slice, amounts: Tensor) -> None:
            total[probes].index_add_(1, ids.cpu(), amounts.T)

        self._window.sweep(self.probes.blocks, self._engine.room, credit)
        return total

    def state(self) -> dict[str, Any]:
        """What is keyed "device" lives with the model."""
        kernel = None if self.kernel is None else [self.kernel.total, self.kernel.history]
        device = {"buffers": self._point.buffers, "momenta": self._causes.momenta, "window": self._window.state()}
        blocks = [block.stop for block in self.probes.blocks]
        return {"books": self.books, "kernel": kernel, "probes": self.fingerprint, "blocks": blocks, "device": device}

    def restore(self, state: dict[str, Any], weights: Weights) -> None:
        self.books, device = state["books"], state["device"]
        if self.kernel is not None:
            self.kernel.total, self.kernel.history = state["kernel"]
        self._point, self._causes.momenta = Point(self.probes, weights, device["buffers"]), device["momenta"]
        self._window.restore(device["window"])
