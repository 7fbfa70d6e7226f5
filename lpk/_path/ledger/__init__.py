"""The tables in which steps are booked. Start at `ledger.py`."""
