"""Questions about training samples: why a prediction is wrong, which labels to check, which samples to keep.

Contributions are in loss units, and negative means that the loss was lowered. They describe the path that training
took; they are not what would happen without the sample.
"""

from lpk.influence._alignment import alignment
from lpk.influence._difficulty import core_set, label_errors
from lpk.influence._explain import explain
from lpk.influence._explanation import Explanation
from lpk.influence._rankings import harmful, helpful, totals
from lpk.influence._table import Table

__all__ = ["Explanation", "Table", "alignment", "core_set", "explain", "harmful", "helpful", "label_errors", "totals"]
