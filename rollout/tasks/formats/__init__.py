"""One reader for each file format. Each yields rows with their places, within the limits in `rows.py`."""
