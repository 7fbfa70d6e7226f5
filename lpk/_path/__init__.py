"""From step records to a Run, by quadrature along steps and a sweep through momentum. Start at `accountant.py`."""
