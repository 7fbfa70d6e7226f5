"""Finding the owner of each row of a live pass, anew for each batch, by the cheapest way that is sure.

1. `loss_fn`, run on the live outputs of the outermost modules, shows whose rows those are.
2. From there the live graph proves equal blocks, as far as nothing in it could have moved a row.
3. For the rest, the pass is repeated on a twin, where autograd labels the rows.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TypeVar

from lpk import _torch
from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.rows.graph import Graph, blocks_at
from lpk._gradients.rows.layouts import Blocks, Rows
from lpk._gradients.rows.outputs import TracedOutput
from lpk._gradients.tracing.calls import LayerCall
from lpk._isolation.model import IsolatedModel
from lpk._isolation.replaced_calls import replaced_calls
from lpk._isolation.sandbox import Sandbox
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.own_loss import LiveOutputs, OwnLoss
from lpk._tracking.capture.second_pass import SecondPass
from lpk._tracking.capture.synchronized import with_live_statistics
from lpk._tracking.capture.tags import ModuleCall
from lpk._tracking.faults import rows_do_not_fit

_T = TypeVar("_T")
Origins = Mapping[TracedOutput, LayerCall | ModuleCall]


class RowFinder:
    """Finds the rows of one batch in one backward pass. `origins` are the outputs that the pass reaches in `graph`.

    `own_loss` is what runs `loss_fn` on the live outputs.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        batch: TrainingBatch,
        graph: Graph,
        origins: Origins,
        own_loss: Callable[[LiveOutputs], OwnLoss],
    ) -> None:
        self._sandbox, self._batch, self._size = sandbox, batch, batch.batch.size
        returned = {output: call for output, call in origins.items() if type(call) is ModuleCall}
        self.module_calls = sorted(set(returned.values()), key=attrgetter("number"))
        layer_calls = [call for call in origins.values() if type(call) is LayerCall]
        self.autocast = next(filter(None, map(attrgetter("autocast"), layer_calls or self.module_calls)), None)
        self.live, self.own_loss = LiveOutputs(sandbox, batch, returned, self.autocast), OwnLoss()
        self._graph = graph
        self._second_pass: SecondPass | None = None
        try:
            self.own_loss = own_loss(self.live)
        except Exception as error:  # the second pass settles whether it is a mistake
            if is_out_of_memory(error):
                raise
            self._labelled()
        known = {
            output.edge[:2]: rows.stride(output.shape) if isinstance(rows, Blocks) else None
            for output, rows in self.own_loss.rows.items()
            if rows is not None
        }
        self._strides = graph.strides(known, self._size)

    def in_second_pass(self, work: Callable[[SecondPass], _T]) -> _T:
        """Repeat the live pass in a sandbox, and call `work` there with that pass."""

        def run(model: IsolatedModel) -> _T:
            with replaced_calls(model.module, with_live_statistics(self._graph)):
                return work(SecondPass(model, self._batch, self.module_calls, self.autocast))

        return self._sandbox.run(run, training=self._sandbox.model.training_modules(), true_derivatives=False)

    def _labelled(self) -> SecondPass:
        try:
            self._second_pass = self._second_pass or self.in_second_pass(SecondPass.label)
            return self._second_pass
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise LPKError(rows_do_not_fit(self._size, error)) from error

    def is_in_own_loss(self, output: TracedOutput) -> bool:
        """Whether `loss_fn` reaches `output` too. If not, it is part of something else, such as a regularizer."""
        return self.leads_to_outputs(output) or self._labelled().has(output.key)

    def leads_to_outputs(self, output: TracedOutput) -> bool:
        """Whether `output` lies on the way to the module outputs that `loss_fn` was run on."""
        return output.edge[:2] in self._strides

    def rows(self, origins: Origins) -> dict[TracedOutput, Rows | None]:
        """The rows of each output in `origins`; None where a row has several owners, or the pass cannot be repeated."""
        found = {output: self._without_second_pass(output) for output in origins}
        if None not in found.values():
            return found
        latest_first = sorted(origins, key=lambda output: -_torch.edge_order(output.edge))
        open_keys = {output.key for output, rows in found.items() if rows is None and output not in self.own_loss.rows}
        for output in latest_first:
            if output.key in open_keys:  # also a proved one, or another call of its layer might take its counterpart
                labelled = self._labelled().rows(output, origins[output])
                found[output] = found[output] or labelled
        return found

    def _without_second_pass(self, output: TracedOutput) -> Rows | None:
        if output in self.own_loss.rows:
            return self.own_loss.rows[output]
        if self._size == 1:
            return Blocks(1) if self.leads_to_outputs(output) else None
        stride = self._strides.get(output.edge[:2])
        return blocks_at(output.shape, stride, self._size) if stride else None
