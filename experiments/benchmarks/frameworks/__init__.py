"""The per-framework runners of `compare_frameworks.py`, and the code that schedules them and reports their results."""
