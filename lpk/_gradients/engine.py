"""Losses and per-sample gradients of batches that lpk runs itself: probes, the flow, the tangent kernels."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from lpk._data.batches import Batch, LossFn
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Term
from lpk._gradients.general import by_loop, by_vmap
from lpk._gradients.rows.outputs import OutputKey
from lpk._gradients.self_check import RuleChoices, TracedPass, check_rules
from lpk._gradients.tracing.tracer import CallTracer
from lpk._gradients.weighted_check import weighted_check
from lpk._interrupts import interruptible, uninterrupted
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import PRESENT, ModelValues
from lpk._memory import Budget
from lpk._torch import patches


class Engine:
    """Gives the losses and per-sample gradients of batches, by passes in `sandbox`. Losses are float64 on the CPU.

    `self_checks` counts the times that the choice of rules may have changed.
    """

    def __init__(self, sandbox: Sandbox, budget: Budget) -> None:
        self.sandbox, self.model, self.budget, self.max_elements = sandbox, sandbox.model, budget, budget.max_elements
        self.self_checks = 0
        self.forget_rule_choices()

    @staticmethod
    def of(model: nn.Module, loss_fn: LossFn, memory_budget: int | None, only: Collection[str] = ()) -> "Engine":
        """An engine for the trainable parameters of `model`, or `only` for those named."""
        named = {name: parameter for name, parameter in model.named_parameters() if name in only} if only else None
        return Engine(Sandbox(TrackedModel.of(model, named), loss_fn), Budget.of(memory_budget))

    def forget_rule_choices(self) -> None:
        """Have the self-check run again, as it must when the set of parameters has changed."""
        self._choices: dict[tuple[bool, bool], RuleChoices] = {}
        self._vmap_works: dict[frozenset[str], bool] = {}

    def rule_choices(
        self,
        batch: Batch,
        at: ModelValues = PRESENT,
        training: Callable[[], Collection[nn.Module]] | None = None,
        unknown: Collection[OutputKey] = (),
    ) -> RuleChoices:
        """The self-check's findings for batches like this one. It runs again if any output in `unknown` is new to it.

        Training passes have findings of their own; `training()` lists their modules in training mode. So do single
        samples, which show nothing of what is shared.
        """
        in_training, single = training is not None, batch.size == 1
        known = self._choices.get((in_training, single))
        if known is not None and known.examined.issuperset(unknown):
            return known
        other = self._choices.get((in_training, not single))
        earlier = known or RuleChoices(shared=other.shared if other else set())
        modules = training() if training else ()
        choices = self.sandbox.run(
            lambda model: check_rules(model, batch.to(model.device), earlier, in_training), at, modules
        )
        choices.examined.update(unknown)
        self._choices[in_training, single] = choices
        self.self_checks += not in_training
        return choices

    def bytes_per_sample(self, batch: Batch, at: ModelValues = PRESENT) -> int:
        """What the gradients of batches like this one take, with the pass that gives them."""
        choices = self.rule_choices(batch, at)
        dense = sum(2 * self.model.parameters[name].nbytes for name in choices.general | choices.rerun)
        return max(1, choices.bytes_per_sample + dense)

    def saved_bytes(self, batch: Batch, at: ModelValues = PRESENT) -> int:
        """What autograd keeps for one more sample, also where no layer sees it, as in attention. `batch` has 3 or more.

        No sample runs alone, since a `squeeze()` in `loss_fn` would fail on that.
        """

        def saved_for(model: IsolatedModel, count: int) -> int:
            kept: dict[int, Tensor] = {}
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(id(t), t).detach(), lambda t: t):
                model.losses(batch.take(range(count)).to(model.device))
            storages = [tensor.untyped_storage() for tensor in kept.values() if tensor.layout is torch.strided]
            kept.clear()  # the graph holds the hook, and so would hold itself
            return sum({id(storage): storage.nbytes() for storage in storages}.values())

        return max(0, self.sandbox.run(lambda model: saved_for(model, 3) - saved_for(model, 2), at))

    def losses(self, batch: Batch, at: ModelValues = PRESENT) -> Tensor:
        return self.sandbox.run(lambda model: _measured(model.losses(batch)), at)

    def gradients(self, batch: Batch, at: ModelValues = PRESENT, merged: bool = True) -> tuple[Tensor, Gradients]:
        """Each sample's loss and gradient, in eval mode at the values `at`.

        Unless they are `merged`, factors stay as the layers gave them, even where the gradients would be smaller.
        """
        choices = self.rule_choices(batch, at)
        found = self.sandbox.run(lambda model: self._gradients(model, batch, choices, merged), at)
        if isinstance(found, tuple):
            return found
        self.rule_choices(batch, at, unknown=found)
        return self.gradients(batch, at, merged)

    def _gradients(
        self, model: IsolatedModel, batch: Batch, choices: RuleChoices, merged: bool
    ) -> tuple[Tensor, Gradients] | set[OutputKey]:
        """The losses and gradients from one traced pass, or else its outputs if the self-check has yet to see some."""
        traced = TracedPass(CallTracer(model, choices.shared), model, batch)
        losses, keys = traced.losses, {output.key for output in traced.ownership.gradients}
        if not keys <= choices.examined:
            return keys
        unruled = {o.key for o, call in traced.calls.items() if not call.has_rules} & keys
        general = choices.general.union(choices.rerun, *(key.parameters for key in traced.mixed() | unruled))
        with torch.no_grad():
            terms = choices.shares(traced.arrived(), batch.size, model, general, merged).terms
        if names := [name for name in model.parameters if name in general]:
            terms |= self._general(model, batch, names, choices, losses)
        return _measured(losses), Gradients(batch.size, terms)

    def _general(
        self, model: IsolatedModel, batch: Batch, names: Collection[str], choices: RuleChoices, losses: Tensor
    ) -> dict[str, list[Term]]:
        """The gradients of the parameters `names` by `vmap` where that works, and else by a loop over the samples."""
        key = frozenset(names)
        if batch.size > 1 and batch.stacked_form() is not None and self._vmap_works.get(key, True):
            try:
                with uninterrupted(), patches.quiet_vmap, interruptible():
                    terms = by_vmap(model, batch, names)
            except Exception:  # vmap's refusals have no type of their own; a real fault comes up again in the loop
                self._vmap_works[key] = False
            else:
                if key not in self._vmap_works:  # a parameter that is reached by a closure silently gets zeros
                    failures = weighted_check(model, losses, choices.epsilon)
                    self._vmap_works[key] = not failures(Gradients(batch.size, terms)) & key
                if self._vmap_works[key]:
                    return terms
        return by_loop(model, batch, names)


def _measured(losses: Tensor) -> Tensor:
    return losses.detach().cpu().to(torch.float64, copy=True)
