"""The result of a run: its ledger, the check of that ledger, and its bound. Start at `run.py`."""
