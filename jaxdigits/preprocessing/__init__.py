"""The input format and the normalization that are fitted on the training data."""
