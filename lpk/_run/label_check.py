"""The check of a table's labels that `lpk verify` stores with its runs, for `lpk report` to show."""

from dataclasses import dataclass

from torch import Tensor

from lpk._storage.plain import stored_as


@stored_as("LabelCheck")
@dataclass(frozen=True, eq=False)
class LabelCheck:
    """Rows of the user's data, each with a score that is higher if its label is more likely wrong.

    `suggestions` are the labels that a model would give them, and `method` says which model, and which rows it covers.
    """

    rows: Tensor
    scores: Tensor
    labels: list[str]
    suggestions: list[str]
    names: list[str] | None
    method: str

    def fits(self, total: int) -> bool:
        """Whether this has the types and shapes of a check of data with `total` rows."""
        texts = [own for own in (self.labels, self.suggestions, self.names) if own is not None]
        are_whole = all(len(own) == len(self.rows) and all(isinstance(text, str) for text in own) for own in texts)
        are_rows = not self.rows.is_floating_point() and bool(((self.rows >= 0) & (self.rows < total)).all())
        are_columns = self.rows.shape == self.scores.shape == (len(self.rows),)
        return are_whole and are_rows and are_columns and isinstance(self.method, str)
