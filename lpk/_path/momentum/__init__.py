"""Following each gradient through the optimizer's momentum. Start at `momenta.py`."""
