"""Rows with named columns, from any file that `datasets` reads. Start reading at `reader.py`."""
