"""The `lpk` command. Start at `main.py`."""
