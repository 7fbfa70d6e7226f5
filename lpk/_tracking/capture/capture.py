"""Tagging the user's own forward pass and hooking their backward pass, so that it leaves each sample's share.

| While | Capture does this |
| --- | --- |
| The model runs forward (`_modules` is not empty) | It collects the calls in which parameters meet samples |
| The outermost module ends | It matches those calls to a batch, and tags their nodes of the autograd graph |
| `backward()` runs (`running` is set) | It has made each tag a hook, which turns the gradient there into shares |
| A module runs under `no_grad`, or the optimizer steps | Nothing: the interceptor is paused |

A call outside any module is tagged at once, and a checkpoint goes forward again inside a backward pass. Ctrl-C ends a
module without a word from torch, so `_modules` is checked against the call stack before it is relied on.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from lpk import _torch
from lpk._data.batches import map_tensors, tensor_arguments, tensors
from lpk._errors import LPKError
from lpk._gradients.layers.registry import spellings
from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.tracing.interception import Interceptor
from lpk._gradients.tracing.tracer import CallTracer, KnownOutputs, ModuleOutput
from lpk._interrupts import uninterrupted
from lpk._isolation.own_work import own_work, present_autocast
from lpk._isolation.randomness import random_state
from lpk._isolation.sandbox import Sandbox
from lpk._tapes.cache import Tapes
from lpk._tracking.batches.matcher import BatchMatcher, TrainingBatch
from lpk._tracking.capture.backward_pass import BackwardPass, Hook
from lpk._tracking.capture.clips import SeenClip, note_clip
from lpk._tracking.capture.synchronized import as_batch_norm
from lpk._tracking.capture.tags import ModuleCall, Tagger
from lpk._tracking.faults import is_mistake

_SCALING = set(
    spellings("mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__", "dot", "matmul", "__matmul__")
)


class Owner(Protocol):
    """What capture needs of the `TrackedLoop` that it works for."""

    def before_backward(self, backward: BackwardPass) -> bool: ...
    def after_backward(self) -> None: ...
    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class _RunningModule:
    """A module whose forward pass is under way. `first_returned` is the place in `_returned` of its first output.

    `random_state` is taken for the outermost module that the self-check knows, and `is_covered` says that this is that
    module or inside it.
    """

    module: nn.Module
    name: str
    is_covered: bool
    frame: FrameType
    first_returned: int
    random_state: list[Tensor] | None


@dataclass(frozen=True)
class _Returned:
    """A module's call, with the random states around it, and each differentiable result with its key and version."""

    module: str
    arguments: Any
    output: Any
    random_states: tuple[list[Tensor], list[Tensor]]
    leaves: list[ModuleOutput]
    autocast: torch.dtype | None


class Capture(CallTracer):
    """Listens to the user's own passes, and gathers each sample's shares. Its faults go to `owner.fail`, never to them.

    `unknown` are the outputs that the self-check had not seen, and `training_when_unknown` the modules that were in
    training mode then. `unwrapped` says that the model ran inside a wrapper other than `wrapper`, and `scales_the_mean`
    that a parameter has been applied to the loss after the mean over the batch. `clips` is a list if clipping is noted.
    `before_forward` is a weak reference to what is called as a forward pass begins, with whether it has gradients.
    `tapes` are those of the layer rules.
    """

    def __init__(self, sandbox: Sandbox, wrapper: nn.Module, owner: Owner) -> None:
        super().__init__(sandbox.model, set())
        self.interceptor, self.matcher = Interceptor(self), BatchMatcher()
        self._sandbox, self._tagger, self.tapes = sandbox, Tagger(), Tapes(sandbox.model.device)
        self.unknown: set[OutputKey] = set()
        self.training_when_unknown: list[nn.Module] = []
        self.unwrapped = self.scales_the_mean = False
        self.running: BackwardPass | None = None
        self.clips: list[SeenClip] | None = None
        self.before_forward: Callable[[], Callable[[bool], None] | None] = lambda: None
        self._wrapper, self._owner, self._numbers = wrapper, owner, itertools.count()
        self._parameters: list[int] = []
        self._names: dict[int, str] = {}
        self._known: KnownOutputs = {}
        self._modules: list[_RunningModule] = []
        self._returned: list[_Returned] = []
        self._handles: list[RemovableHandle] = []
        self._in_hook = self._wants_shares = False
        self._synchronized: list[tuple[str, tuple[Any, ...], Tensor]] = []  # each waits for its result to get a node
        self.move_to_this_thread()

    def move_to_this_thread(self) -> None:
        self._thread = threading.get_ident()

    @property
    def is_on_this_thread(self) -> bool:
        """The training thread is the one that made the tracker, until another runs the model on a batch."""
        return threading.get_ident() == self._thread

    def expect(self, batch: TrainingBatch) -> None:
        """Get ready for a forward pass on a batch like this one."""
        self.shared, self._names = batch.choices.shared, self.model.tree().names
        self._known = batch.choices.returned
        self._modules, self._returned, self.calls = [], [], []

    def follow_parameters(self) -> None:
        if self._parameters != (parameters := list(map(id, self.model.parameters.values()))):
            self.forget_derived()
            self.unknown, self._parameters = set(), parameters

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self._owner.fail(error)

    # The forward pass.

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a torch function. Trace it if it takes a parameter, and pass on the mark of any batch that it takes."""
        if self.matcher.arrivals:
            self._take_arrivals()
        if self._synchronized:
            self._safely(self._trace_synchronized)
        arguments = tensor_arguments(args, kwargs)
        mark = self.matcher.marked(arguments)
        concerned = self.concerns(function, arguments)
        state = self.state_before(function, arguments) if concerned else None
        result = function(*args, **kwargs)
        if concerned:
            self._safely(self.trace, function, args, kwargs, arguments, result, state)
            if function in _SCALING and self.running is None:
                self._note_scaling(arguments, result)
        if function is torch.batch_norm_elemt and self._modules:
            self._synchronized.append((self._modules[-1].name, args, result))
        if self.clips is not None and function in _torch.CLAMPS and not self._modules:
            self._safely(note_clip, self.clips, arguments, self.model)
        if mark is not None:
            if self._modules or self.calls:
                self.matcher.saw(mark)
            elif self.running is None and isinstance(result, Tensor | tuple | list):
                self._safely(self.matcher.pass_on, mark, function, args, kwargs, result)
        if self.calls and not self._modules:
            self._safely(self._tag_forward)
        return result

    def _trace_synchronized(self) -> None:
        module, args, result = self._synchronized.pop()
        with _torch.NoFunctionModes():
            args = as_batch_norm(module, args, result)
        if self.concerns(F.batch_norm, arguments := tensor_arguments(args, {})):
            self.trace(F.batch_norm, args, {}, arguments, result, None)

    def _note_scaling(self, arguments: list[Tensor], result: Tensor) -> None:
        """A parameter that scales a figure of the whole batch explains a gradient that no sample accounts for."""
        with _torch.NoFunctionModes():
            batch = self.matcher.current
            if batch is not None and result.ndim < 2 and result.shape != (batch.batch.size,):
                self.scales_the_mean |= any(t.requires_grad and id(t) not in self.sources for t in arguments)

    def _take_arrivals(self) -> None:
        """Announce the batches that another thread has fetched, unless a pass is under way."""
        if self.matcher.arrivals and not self._modules and self.running is None:
            with uninterrupted():
                self.move_to_this_thread()
                while self.matcher.arrivals:
                    self.matcher.arrivals.popleft()()

    def wakes_for(self, module: nn.Module, args: Any) -> bool:
        if id(module) not in self.model.tree().names:
            return False
        self._take_arrivals()
        # Until now nothing was seen, so a view of a batch's tensor has no mark of its own.
        if mark := self.matcher.marked(map(_torch.view_base, tensors(args))):
            self.matcher.saw(mark)
        return True

    def enter_module(self, module: nn.Module, frame: FrameType) -> None:
        if (key := id(module)) in self._names:
            self._end_abandoned_forward()
            if not self._modules:
                self._take_arrivals()
                self._announce_forward(may_train=True)
            is_known = self._names[key] in self._known
            is_inside = bool(self._modules) and self._modules[-1].is_covered
            state = random_state(self.model.device) if is_known and not is_inside else None
            covered = is_known or is_inside
            self._modules += [_RunningModule(module, self._names[key], covered, frame, len(self._returned), state)]
        elif isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            self.unwrapped |= module.module is self.model.module and module is not self._wrapper

    def skip_module(self, module: nn.Module) -> None:
        if id(module) in self._names:
            self._announce_forward(may_train=False)

    def _announce_forward(self, may_train: bool) -> None:
        if not self._modules and self.running is None and (listener := self.before_forward()):
            self._safely(listener, may_train)

    def _end_abandoned_forward(self) -> None:
        """Forget the modules that Ctrl-C has ended without a word from torch."""
        if self._modules and not _torch.is_running(self._modules[-1].frame):
            self._modules = [running for running in self._modules if _torch.is_running(running.frame)]
            if not self._modules:
                self._safely(self._tag_forward)

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._synchronized:
            self._safely(self._trace_synchronized)
        if not self._modules or (ended := self._modules[-1]).module is not module:
            return
        del self._modules[-1]
        try:
            if self.running is None and ended.name in self._known:
                self._note_output(ended, (args, kwargs), output)
            if not self._modules:
                self._tag_forward()
        except Exception as error:
            self._owner.fail(error)

    def _note_output(self, ended: _RunningModule, arguments: Any, output: Any) -> None:
        if leaves := self.module_outputs(ended.name, output, self._known[ended.name]):
            after = [] if ended.random_state is None else random_state(self.model.device)
            states, autocast = (ended.random_state or [], after), present_autocast(self.model.device)
            # The outermost output that the self-check knows stands for those inside it.
            self._returned[ended.first_returned :] = [
                _Returned(ended.name, arguments, output, states, leaves, autocast)
            ]

    def _tag_forward(self) -> None:
        """Tag the calls and outputs that have been collected, now that it is known whose they are."""
        calls, returned, self.calls, self._returned = self.calls, self._returned, [], []
        if not calls and not returned:
            return
        with _torch.NoFunctionModes():
            # A checkpoint's second forward pass belongs to the batch whose backward pass has reached it.
            batch = (self.running and self.running.last) or self.matcher.match()
            if isinstance(batch, TrainingBatch) and batch.mistake is not None:
                batch = batch.mistake  # it matters only if this is a training pass
            for call, outputs in calls:
                for output in outputs:
                    self._tagger.tag(output, call, batch)
                    if isinstance(batch, TrainingBatch) and output.key not in batch.choices.examined:
                        self._note_unknown(output.key)
            for entry in returned:
                module_call = self._copied(entry)
                for leaf, key, _ in entry.leaves:
                    self._tagger.tag(TracedOutput.of(leaf, key, self.sources), module_call, batch)

    def _note_unknown(self, key: OutputKey) -> None:
        if key not in self.unknown:
            self.training_when_unknown = self.model.training_modules()
            self.unknown.add(key)

    def _copied(self, returned: _Returned) -> ModuleCall:
        args, kwargs = returned.arguments
        args, kwargs = map_tensors(Tensor.detach, args), kwargs and map_tensors(Tensor.detach, kwargs)
        result = map_tensors(lambda tensor: tensor.detach().clone(), returned.output, objects=False)
        unchanged = all(_torch.version(leaf) == version for leaf, _, version in returned.leaves)
        before, after = returned.random_states
        number = next(self._numbers)
        return ModuleCall(returned.module, args, kwargs, result, before, after, unchanged, number, returned.autocast)

    # The backward pass.

    @contextmanager
    def backward_pass(self, roots: Any, retain_graph: bool, inputs: Any) -> Iterator[None]:
        """Turn the tags that `roots` lead to into hooks for the block, and then hand their shares to the owner."""
        graph = _graph(roots)
        if self.running is not None:  # inside a reentrant checkpoint
            self._hook(self.running, graph)
            yield
            return
        self._end_abandoned_forward()
        backward = BackwardPass(None if inputs is None else set(map(id, _listed(inputs))))
        self._wants_shares, self.running = self._owner.before_backward(backward), backward
        try:
            self._hook(backward, graph)
            yield
        finally:
            for handle in self._handles:
                handle.remove()
            self.running, self._in_hook, self._modules, self.calls, self._handles = None, False, [], [], []
        if not retain_graph:
            self.forget_derived()
            if inputs is None:
                self._tagger.remove_from(graph)
        self._owner.after_backward()

    def _hook(self, backward: BackwardPass, graph: Graph) -> None:
        """Find whose rows are whose at each tag in `graph`, and have `_take` called with the gradient there."""
        if not self._wants_shares or backward.mistake is not None or self._in_hook:
            return
        try:
            with own_work(self.model.device):
                for batch, hook in backward.hooks(self._sandbox, self.tapes, graph, self._tagger.tags_in(graph)):
                    take = functools.partial(self._take, backward, batch, hook)
                    self._handles.append(hook[0].edge.node.register_prehook(take))
        except Exception as error:
            if isinstance(error, LPKError) and is_mistake(error):
                backward.mistake = error
            else:
                self._owner.fail(error)

    def _take(self, backward: BackwardPass, batch: TrainingBatch, hook: Hook, grads: Any) -> None:
        output, add = hook
        grad = grads[output.edge.output_nr]
        if grad is not None and self.interceptor.attached and not self._in_hook:  # not the general path's own passes
            with own_work(self.model.device):
                backward.last, self._in_hook = batch, True
                try:
                    add(output.shaped(grad.detach() if grad.requires_grad else grad))
                except Exception as error:
                    self._owner.fail(error)
                self._in_hook = False


def _listed(one_or_more: Any) -> list[Any]:
    if isinstance(one_or_more, dict):
        return list(one_or_more.values())
    return [one_or_more] if isinstance(one_or_more, Tensor | GradientEdge) else list(one_or_more)


def _graph(roots: Any) -> Graph:
    with _torch.NoFunctionModes():
        return Graph(root.grad_fn if isinstance(root, Tensor) else root.node for root in _listed(roots))
