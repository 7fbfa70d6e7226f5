"""`lpk verify`: what is trained, how it is checked, and what is printed. Start at `checks.py`."""
