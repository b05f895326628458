"""Files that are copied into an export, as its `runtime.py` and `example.py`.

They run where kerasperf is not installed, so they import none of it.
"""
