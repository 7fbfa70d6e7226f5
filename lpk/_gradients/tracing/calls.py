"""One call in which parameters met samples, and each sample's share of its parameter gradients."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import map_tensors, tensors
from lpk._gradients.forms.terms import Term
from lpk._gradients.general import one_by_one
from lpk._gradients.layers.recurrent import RECURRENT, draws_in_cudnn, recurrent_weights
from lpk._gradients.layers.registry import RULES
from lpk._gradients.rows.layouts import Blocks, Rows
from lpk._gradients.tracing.sources import ParameterSource, parameter_terms
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import autocast
from lpk._isolation.randomness import set_random_state, without_drawing
from lpk._tapes.cache import Tapes
from lpk._weights import working_dtype


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A call of a torch `function` in which parameters met samples, kept from the forward pass for the backward pass.

    `args` and `kwargs` are cut off from the graph. `tensors` are those among them, and `settings` is all the rest.
    `sources` maps the `id` of a tensor there to the parameters behind it, and `borrowed` are the tensors that are not
    copies. `random_state` is kept for functions without rules, which are run again.
    """

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    sources: dict[int, ParameterSource]
    tensors: list[Tensor]
    borrowed: list[Tensor]
    settings: list[Any]
    autocast: torch.dtype | None
    random_state: list[Tensor] | None

    def shares(
        self,
        place: int,
        grad: Tensor,
        rows: Rows,
        model: TrackedModel,
        skip: Collection[str],
        rerun: Collection[str],
        tapes: Tapes | None = None,
    ) -> list[tuple[str, Term, bool]]:
        """Each parameter's name, its per-sample gradients, and whether rules gave them.

        `grad` arrived at the output in `place`. Parameters in `skip` are left out, and those in `rerun` get no rule.
        `tapes` are for a call in the user's own pass, and the gradients then share no memory with that pass.
        """
        if not rows.size:
            return []
        wanted = self.sources
        if skip:
            wanted = {key: source for key, source in wanted.items() if not all(n in skip for n in source.names)}
        ruled = [key for key in wanted if not any(n in rerun for n in wanted[key].names)] if rerun else [*wanted]
        if tapes is None:
            terms = self._closed_forms(ruled, place, grad, rows)
        else:
            terms = self._owned_closed_forms(ruled, place, grad, rows, tapes)
        general = {}
        if left := [key for key in wanted if key not in terms]:
            general = self._by_rerun(left, place, grad, rows, model)
        found = []
        for key, term in (terms | general).items():
            source = wanted[key]
            own = [(source.names[0], term, True)] if source.is_parameter else parameter_terms(source, term, model)
            for name, term, is_closed_form in own:
                if name not in skip:
                    term = term if type(rows) is Blocks else term.map(rows.spread)
                    found += [(name, term, is_closed_form and key in terms)]
        return found

    def _closed_forms(self, keys: list[int], place: int, grad: Tensor, rows: Rows) -> dict[int, Term]:
        if self.function not in RECURRENT or not keys or self.kwargs:
            return self.by_rules(keys, grad, rows)
        with self._as_it_was(grad.device, None):
            unrolled = recurrent_weights(self.function, self.args, place, grad, rows)
        return {key: term for key, term in unrolled.items() if key in keys}

    def _owned_closed_forms(
        self, keys: list[int], place: int, grad: Tensor, rows: Rows, tapes: Tapes
    ) -> dict[int, Term]:
        """The `_closed_forms` in memory of their own. For a call like an earlier one, a tape makes them."""
        ids = [*map(id, self.tensors)]

        def by_tensor() -> list[Term | None]:
            terms, owned = self._closed_forms(keys, place, grad, rows), copying([grad, *self.borrowed])
            return [terms[key].map(owned) if key in terms else None for key in ids]

        if type(rows) is Blocks:  # labels depend on the data
            which = self.function, self.autocast, place, rows.size, rows.axis, rows.run, *map(keys.__contains__, ids)
            found = tapes.run((*which, *self.settings), by_tensor, [grad, *self.tensors])
        else:
            found = by_tensor()
        return {key: term for key, term in zip(ids, found, strict=True) if term is not None}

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
        found = [tensor for tensor in self.tensors if id(tensor) not in self.sources]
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
        inputs: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) in keys:
                tensor = inputs.setdefault(id(tensor), tensor.detach().requires_grad_())
            return tensor.clone()  # the function may write to its arguments

        with self._as_it_was(model.device, self.autocast), torch.enable_grad():
            args, kwargs = map_tensors(copy, (tuple(self.args), self.kwargs))
            result = tensors(self.function(*args, **kwargs))[place]
        with interruptible():
            return one_by_one(inputs, lambda sample: (result, rows.only(grad, sample)), rows.size)

    @contextmanager
    def _as_it_was(self, device: torch.device, autocast_dtype: torch.dtype | None) -> Iterator[None]:
        """A block that draws the random numbers which the call drew."""
        with without_drawing(device), autocast(device, autocast_dtype):
            set_random_state(self.random_state or [], device)
            yield


def copying(users: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """A function that copies a tensor if it shares memory with one of the `users`, and else returns it as it is.

    A gradient may become a parameter's `.grad`, and an input may be a view of a weight or be changed later. A layer's
    weight and bias both keep its gradient, and get one copy of it.
    """
    with _torch.NoFunctionModes():  # a tape may know where tensors lie, though not what they hold
        memory = {tensor.untyped_storage().data_ptr() for tensor in users if tensor.layout is torch.strided}
    copies: dict[tuple[int, int], Tensor] = {}

    def owned(tensor: Tensor) -> Tensor:
        with _torch.NoFunctionModes():
            is_shared, place = tensor.untyped_storage().data_ptr() in memory, (tensor.data_ptr(), tensor.nbytes)
        if not is_shared or not tensor.is_contiguous():
            return tensor.clone() if is_shared else tensor
        if place not in copies:
            copies[place] = tensor.clone()
        return copies[place].view(tensor.shape)

    return owned
