"""Data augmentation on the device. Each example's transformation is a function of its seed."""
