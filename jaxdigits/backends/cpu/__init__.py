"""The float32 CPU backend.

Within this package, feature maps are HWNC. With the spatial axes outermost, every shift, tile and window moves
contiguous rows of examples x channels, which XLA vectorizes. Optimization barriers stop XLA from recomputing one pass
inside the next.
"""
