"""One call in which parameters met samples, and each sample's share of its parameter gradients."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk._data.batches import map_tensors, tensor_arguments, tensors
from lpk._gradients.forms.terms import Term
from lpk._gradients.general import one_by_one
from lpk._gradients.layers.recurrent import RECURRENT, draws_in_cudnn, recurrent_weights
from lpk._gradients.layers.registry import RULES
from lpk._gradients.rows.layouts import Rows
from lpk._gradients.tracing.sources import ParameterSource, parameter_terms
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import autocast
from lpk._isolation.randomness import set_random_state, without_drawing
from lpk._weights import working_dtype


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A call of a torch `function` in which parameters met samples, kept from the forward pass for the backward pass.

    `args` and `kwargs` are cut off from the graph; `sources` maps the `id` of a tensor there to the parameters behind
    it, and `borrowed` are those that are not copies. `random_state` is kept for functions without rules, which are run
    again.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: dict[int, ParameterSource]
    borrowed: list[Tensor]
    autocast: torch.dtype | None
    random_state: list[Tensor] | None

    def shares(
        self, place: int, grad: Tensor, rows: Rows, model: TrackedModel, skip: Collection[str], rerun: Collection[str]
    ) -> Iterator[tuple[str, Term, bool]]:
        """Each parameter's name, its per-sample gradients, and whether rules gave them.

        `grad` arrived at the output in `place`. Parameters in `skip` are left out, and those in `rerun` get no rule.
        """
        if not rows.size:
            return
        wanted = {key: source for key, source in self.sources.items() if not all(n in skip for n in source.names)}
        ruled = [key for key, source in wanted.items() if not any(name in rerun for name in source.names)]
        if self.function in RECURRENT and ruled and not self.kwargs:
            with self._as_it_was(model.device, None):
                unrolled = recurrent_weights(self.function, self.args, place, grad, rows)
            terms = {key: term for key, term in unrolled.items() if key in ruled}
        else:
            terms = self.by_rules(ruled, grad, rows)
        general = self._by_rerun([key for key in wanted if key not in terms], place, grad, rows, model)
        for key, term in (terms | general).items():
            for name, own, is_closed_form in parameter_terms(wanted[key], term, model):
                if name not in skip:
                    yield name, own.map(rows.spread), is_closed_form and key in terms

    @property
    def operation(self) -> str:
        """The kind of call, as torch's switches for the precision name it."""
        if self.function in RECURRENT:
            return "rnn"
        return "conv" if getattr(self.function, "__name__", "").startswith("conv") else "matmul"

    @property
    def has_rules(self) -> bool:
        return self.function in RULES or self.function in RECURRENT

    @property
    def can_run_again(self) -> bool:
        return not draws_in_cudnn(self.function, self.args)

    def data(self) -> list[Tensor]:
        """The arguments that are not sources, without a norm's running statistics."""
        found = [tensor for tensor in tensor_arguments(self.args, self.kwargs) if id(tensor) not in self.sources]
        return found[:1] if self.function in RULES else found

    def by_rules(self, keys: list[int], grad: Tensor, rows: Rows) -> dict[int, Term]:
        """The gradients for those of the sources `keys` that a rule covers."""
        rules = RULES.get(self.function)
        if rules is None:
            return {}
        given = dict(zip(rules.positional, self.args, strict=False)) | self.kwargs
        dtype = working_dtype(grad.dtype)
        arguments = given
        if self.autocast is not None or dtype != grad.dtype:
            # Autocast rounds the input to the dtype of the output; the gradient is that of the rounded input.
            arguments = {
                name: (value if name.startswith("running") else value.to(grad.dtype)).to(dtype)
                if isinstance(value, Tensor) and value.is_floating_point()
                else value
                for name, value in given.items()
            }
            grad = grad.to(dtype)
        terms = {}
        for name, value in given.items():
            rule = rules.by_argument.get(name)
            if id(value) in keys and rule is not None and (term := rule(arguments, grad, rows)) is not None:
                terms[id(value)] = term
        return terms

    def _by_rerun(self, keys: list[int], place: int, grad: Tensor, rows: Rows, model: TrackedModel) -> dict[int, Term]:
        """Run the call again as it was, and pull back each sample's rows of the gradient."""
        if not keys:
            return {}
        inputs: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) in keys:
                tensor = inputs.setdefault(id(tensor), tensor.detach().requires_grad_())
            return tensor.clone()  # the function may write to its arguments

        with self._as_it_was(model.device, self.autocast), torch.enable_grad():
            args, kwargs = map_tensors(copy, (self.args, self.kwargs))
            result = tensors(self.function(*args, **kwargs))[place]
        with interruptible():
            return one_by_one(inputs, lambda sample: (result, rows.only(grad, sample)), rows.size)

    @contextmanager
    def _as_it_was(self, device: torch.device, autocast_dtype: torch.dtype | None) -> Iterator[None]:
        """A block that draws the random numbers which the call drew."""
        with without_drawing(device), autocast(device, autocast_dtype):
            set_random_state(self.random_state or [], device)
            yield
