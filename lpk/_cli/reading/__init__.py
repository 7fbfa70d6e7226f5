"""Reading the data for the built-in network. Start at `tables.py`."""
