"""Hooking the user's own forward pass, so that their backward pass leaves each sample's share of the gradient.

| State | How it shows | Leaves it |
| --- | --- | --- |
| Detached | The interceptor is not attached | `attach`, when a batch is announced: listening |
| Listening | Nothing else below holds | A module of the model is called: forward. `backward()`: backward |
| Forward | `_modules` is not empty | The outermost module ends: its calls are matched to a batch and hooked |
| Backward | `running` is set | The pass ends, however: listening. A checkpoint goes forward again inside it |
| Paused | The interceptor is: under `no_grad`, and in the optimizer | That call ends: listening |

A call outside any module is hooked at once. Ctrl-C ends a module without a word from torch, so the state "forward" is
checked against the call stack before it is relied on.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lpk import _torch
from lpk._errors import LPKError
from lpk._gradients.batches import map_tensors, tensor_arguments
from lpk._gradients.calls import Call, Output, OutputKey
from lpk._gradients.interception import Interceptor, unobserved
from lpk._gradients.model import TrackedModel
from lpk._gradients.tracer import CallTracer
from lpk._restoring import restoring
from lpk._tracking.backward_pass import BackwardPass, BatchGradients, GeneralOutput, ModelOutput
from lpk._tracking.batch_matcher import BatchMatcher, TrainingBatch


class Owner(Protocol):
    def before_backward(self, backward: BackwardPass) -> None: ...
    def after_backward(self) -> None: ...
    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class _RunningModule:
    """`first_returned` is the place in `_returned` of the first output from inside it."""

    module: nn.Module
    frame: FrameType
    first_returned: int


@dataclass(frozen=True)
class _Returned:
    """A module's output, with each differentiable tensor, its key and its version."""

    module: str
    output: Any
    leaves: list[tuple[Tensor, OutputKey, int]]


class Capture(CallTracer):
    """A fault in here never reaches the user's pass: it goes to `owner.fail`.

    `unknown` are the outputs that the self-check had not seen, and `training_when_unknown` the modules that were in
    training mode then. `unwrapped` says that the model ran inside a wrapper other than `wrapper`.
    """

    def __init__(self, model: TrackedModel, wrapper: nn.Module, owner: Owner) -> None:
        super().__init__(model, set())
        self.interceptor, self.matcher = Interceptor(self), BatchMatcher()
        self.unknown: set[OutputKey] = set()
        self.training_when_unknown: list[nn.Module] = []
        self.unwrapped = False
        self.running: BackwardPass | None = None
        self._wrapper, self._owner, self._numbers = wrapper, owner, itertools.count()
        self._parameters: list[int] = []
        self._names: dict[int, str] = {}
        self._known: dict[OutputKey, Any] = {}
        self._modules: list[_RunningModule] = []
        self._returned: list[_Returned] = []
        self._general: dict[GeneralOutput, GradientEdge] = {}
        self._in_hook = False

    def expect(self, batch: TrainingBatch) -> None:
        self.shared, self._known, self._names = batch.plan.shared, batch.plan.layouts, self.model.module_names()
        self._modules, self._returned, self.calls = [], [], []

    def follow_parameters(self) -> None:
        if self._parameters != (parameters := list(map(id, self.model.parameters.values()))):
            self.forget_graphs()
            self.unknown, self._parameters = set(), parameters

    def forget_graphs(self) -> None:
        self._general = {}
        self.forget_derived()

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self._owner.fail(error)

    # The forward pass.

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = tensor_arguments(args, kwargs)
        batch = self.matcher.marked(arguments) if self.matcher.marks else None
        concerned = self.concerns(function, arguments)
        state = self.state_before(function, arguments) if concerned else None
        result = function(*args, **kwargs)
        if concerned:
            self._safely(self.trace, function, args, kwargs, arguments, result, state)
        if batch is not None:
            if self._modules or self.calls:
                self.matcher.saw(batch)
            elif isinstance(result, Tensor | tuple | list):
                self.matcher.mark(result, batch)
        if self.calls and not self._modules:
            self._safely(self._hook_forward)
        return result

    def enter_module(self, module: nn.Module, frame: FrameType) -> None:
        if id(module) in self._names:
            self._end_abandoned_forward()
            self._modules.append(_RunningModule(module, frame, len(self._returned)))
        elif isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            self.unwrapped |= module.module is self.model.module and module is not self._wrapper

    def _end_abandoned_forward(self) -> None:
        if self._modules and not _torch.is_running(self._modules[-1].frame):
            self._modules = [running for running in self._modules if _torch.is_running(running.frame)]
            if not self._modules:
                self._safely(self._hook_forward)

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._modules and self._modules[-1].module is module:
            self._safely(self._note_output, self._modules.pop(), output)
            if not self._modules:
                self._safely(self._hook_forward)

    def _note_output(self, ended: _RunningModule, output: Any) -> None:
        if self.running is None:
            name = self._names[id(ended.module)]
            with _torch.NoFunctionModes():
                leaves = [
                    (t, key, _torch.version(t)) for t, key in self.module_outputs(name, output) if key in self._known
                ]
            if leaves:  # the outermost output that the self-check knows stands for those inside it
                self._returned[ended.first_returned :] = [_Returned(name, output, leaves)]

    def _hook_forward(self) -> None:
        """Hook the calls and outputs that have been collected, now that it is known whose they are."""
        calls, returned, self.calls, self._returned = self.calls, self._returned, [], []
        if not calls and not returned:
            return
        with _torch.NoFunctionModes():
            # A checkpoint's second forward pass belongs to the batch whose backward pass has reached it.
            batch = (self.running and self.running.last) or self.matcher.match()
            of_calls = [output for _, outputs in calls for output in outputs]
            of_modules = [[Output.of(leaf, key, self.sources) for leaf, key, _ in entry.leaves] for entry in returned]
            if isinstance(batch, LPKError):
                self._hook_mistake(batch, of_calls)
            elif mistake := batch.mistake or _row_mismatch(batch, list(itertools.chain(*of_modules)) or of_calls):
                self._hook_mistake(mistake, of_calls)
            else:
                batch.general |= batch.plan.general
                for call, outputs in calls:
                    self._hook_call(batch, call, outputs)
                for entry, outputs in zip(returned, of_modules, strict=True):
                    self._hook_output(batch, entry, outputs)

    def _hook_mistake(self, mistake: LPKError, outputs: list[Output]) -> None:
        def report(_: Any) -> None:  # it matters only if this is a training pass
            if self.running is not None:
                self.running.mistake = mistake

        for output in outputs:
            output.edge.node.register_prehook(report)

    def _hook_call(self, batch: TrainingBatch, call: Call, outputs: list[Output]) -> None:
        for output in outputs:
            if (rows := batch.plan.rows(output, batch.batch.size)) is not None:
                self._on_gradient(output, batch, BatchGradients.add_call, call, output.key.place, rows)
                continue
            batch.general.update(output.key.parameters)
            if output.key not in self.unknown:
                self.training_when_unknown = self.model.training_modules()
                self.unknown.add(output.key)

    def _hook_output(self, batch: TrainingBatch, returned: _Returned, outputs: list[Output]) -> None:
        value = map_tensors(lambda tensor: tensor.detach().clone(), returned.output)
        copied = ModelOutput(returned.module, value, next(self._numbers))
        unchanged = all(_torch.version(leaf) == version for leaf, _, version in returned.leaves)
        for output in sorted(outputs, key=lambda output: _torch.edge_order(output.edge)):
            if (rows := batch.plan.rows(output, batch.batch.size)) is None:
                continue
            if unchanged:
                order = _torch.edge_order(output.edge)
                self._on_gradient(output, batch, BatchGradients.add_output, copied, output.key.place, rows, order)
            if batch.general and all(edge[:2] != output.edge[:2] for edge in self._general.values()):
                general = GeneralOutput(output.edge.output_nr)
                self._on_gradient(output, batch, BatchGradients.add_general, general, dict(self._general), rows)
                self._general[general] = output.edge

    # The backward pass.

    def _on_gradient(self, output: Output, batch: TrainingBatch, add: Callable[..., None], *args: Any) -> None:
        """Have the user's backward pass call `add(the batch's gradients, *args, gradient at output)`.

        The hook lets go of all that once the graph is used up, since the user's `loss` may keep the graph for long.
        """
        held = [functools.partial(self._take, batch, add, args, output.edge.output_nr, output.shape)]

        def hook(grads: tuple[Tensor | None, ...]) -> None:
            if held and held[0](grads):
                held.clear()

        output.edge.node.register_prehook(hook)

    def _take(
        self, batch: TrainingBatch, add: Callable[..., None], args: Any, position: int, shape: Any, grads: Any
    ) -> bool:
        """Returns whether the graph is used up."""
        if (backward := self.running) is None or self._in_hook:  # `autograd.grad`, the user's or lpk's own
            return False

        def work() -> None:
            add(backward.reaching(batch, self.model), *args, grads[position].detach().reshape(shape))

        if grads[position] is not None and self.interceptor.attached:
            self._in_hook = True
            self._safely(unobserved, work, self.model.device)
            self._in_hook = False
        return not backward.retain_graph

    def backward(self, run: Callable[[], None], retain_graph: bool, inputs: Any) -> None:
        if self.running is not None:  # inside a reentrant checkpoint
            return run()
        self._end_abandoned_forward()
        chosen = (
            None if inputs is None else tensor_arguments((inputs if isinstance(inputs, Tensor) else [*inputs],), {})
        )
        backward = BackwardPass(retain_graph, None if chosen is None else set(map(id, chosen)))
        self._owner.before_backward(backward)

        def running() -> None:
            self.running = backward
            run()

        restoring(self._end_backward, running)
        if not retain_graph:
            self.forget_graphs()
        return self._owner.after_backward()

    def _end_backward(self) -> None:
        self.running, self._in_hook, self._modules, self.calls = None, False, [], []


def _row_mismatch(batch: TrainingBatch, outputs: list[Output]) -> LPKError | None:
    for output in outputs:
        layout = batch.plan.layouts.get(output.key)
        if layout is not None and not layout.fits(output.shape, batch.batch.size):
            return LPKError(
                f"The model produced shape {tuple(output.shape)} in a pass over a batch of {batch.batch.size} ids. If "
                "the loop filters, splits or joins batches, name the rows it uses with tracker.observe(batch, ids)."
            )
    return None
