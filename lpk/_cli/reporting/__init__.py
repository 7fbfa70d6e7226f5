"""`lpk report`: the page and the CSV files. Start at `report.py`."""
