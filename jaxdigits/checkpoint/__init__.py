"""Checkpoints and run directories: their schema, Orbax I/O, verification and retention."""
