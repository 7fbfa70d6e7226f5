"""One call in which parameters met samples, and each sample's share of its parameter gradients."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lpk._gradients.batches import map_tensors, tensors
from lpk._gradients.gradients import working_dtype
from lpk._gradients.interception import unobserved
from lpk._gradients.isolation import Sandbox, set_random_state
from lpk._gradients.rows import Rows
from lpk._gradients.rules import RULES
from lpk._gradients.sources import Source, closed_form, pull_back, stack_samples
from lpk._gradients.terms import Term


class Site(NamedTuple):
    """What stays the same about a result from pass to pass: the function or module that made it, and from what."""

    maker: Any
    parameters: tuple[str, ...]
    place: Any
    ndim: int


@dataclass(frozen=True)
class Result:
    site: Site
    shape: torch.Size


@dataclass(frozen=True)
class Tap(Result):
    """The point in the autograd graph where the gradient of a result arrives."""

    edge: GradientEdge

    @staticmethod
    def on(result: Tensor, site: Site, sources: Collection[int]) -> "Tap":
        node = result.grad_fn
        if type(node).__name__ == "ToCopyBackward0" and node is not None:
            # Mixed precision hands back a cast of the output, while the loss may have been taken from the original.
            original, position = node.next_functions[0]
            if original is not None and original.next_functions:
                return Tap(site, result.shape, GradientEdge(original, position))
        # An in-place change to a view takes the view's node out of the graph, so its base is tapped instead.
        base = result._base
        if base is None or base.grad_fn is None or id(base) in sources:
            base = result
        whole = base.numel() == result.numel() and base.is_contiguous() and result.is_contiguous()
        return Tap(site, result.shape, get_gradient_edge(base if whole else result))

    def on_gradient(self, callback: Callable[[Result, Tensor], None]) -> None:
        # The hook must not refer to its own node: Python cannot collect a cycle that runs through the graph.
        result, position = Result(self.site, self.shape), self.edge.output_nr

        def hook(grads: tuple[Tensor | None, ...]) -> None:
            if (grad := grads[position]) is not None:
                with unobserved(), torch.no_grad():
                    callback(result, grad.detach().reshape(result.shape))

        self.edge.node.register_prehook(hook)


@dataclass
class Call:
    """`args` and `kwargs` are cut off from the graph; `sources` maps the `id` of a tensor there to its origin.

    `random_state` is kept for functions without rules, which have to be run again.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: dict[int, Source]
    autocast: torch.dtype | None
    random_state: list[Tensor] | None

    def release(self) -> None:
        """Let go of the activations: the user's `loss` may keep the graph, and its hooks, for long."""
        self.args, self.kwargs, self.sources = (), {}, {}

    def shares(
        self, tap: Result, grad: Tensor, rows: Rows, sandbox: Sandbox, skip: Collection[str], rerun: Collection[str]
    ) -> Iterator[tuple[str, Term, bool]]:
        """Each parameter's name, its per-sample gradients through `tap`, and whether rules gave them.

        Parameters in `skip` are left out, and those in `rerun` get no rule.
        """
        wanted = {key: source for key, source in self.sources.items() if not all(n in skip for n in source.names)}
        ruled = [key for key, source in wanted.items() if not any(name in rerun for name in source.names)]
        terms = self._by_rules(ruled, grad, rows)
        general = self._by_rerun([key for key in wanted if key not in terms], tap, grad, rows, sandbox)
        for key, term in (terms | general).items():
            source = wanted[key]
            if (direct := closed_form(source, term, sandbox)) is not None:
                yield source.names[0], direct, key in terms
            else:
                yield from ((name, t, False) for name, t in pull_back(source, term, sandbox) if name not in skip)

    def _by_rules(self, keys: list[int], grad: Tensor, rows: Rows) -> dict[int, Term]:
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

    def _by_rerun(self, keys: list[int], tap: Result, grad: Tensor, rows: Rows, sandbox: Sandbox) -> dict[int, Term]:
        """Run the call again as it was, and pull back each sample's rows of the gradient."""
        if not keys:
            return {}
        inputs: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) in keys:
                tensor = inputs.setdefault(id(tensor), tensor.detach().requires_grad_())
            return tensor.clone()  # the function may write to its arguments

        with sandbox.shielded(), torch.enable_grad():
            args, kwargs = map_tensors(copy, (self.args, self.kwargs))
            if self.random_state is not None:
                set_random_state(self.random_state, sandbox.device)
            with torch.autocast(sandbox.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
                result = tensors(self.function(*args, **kwargs))[tap.site.place]
            wanted = list(inputs.values())
            samples = [
                torch.autograd.grad(result, wanted, rows.only(grad, sample), retain_graph=True, allow_unused=True)
                for sample in range(rows.size)
            ]
        found = zip(inputs, zip(*samples, strict=True), strict=True)
        return {key: stack_samples(grads) for key, grads in found if grads[0] is not None}
