"""Which rows of a tensor belong to which sample. Start at `layouts.py`."""
