"""Evaluation and prediction with a trained run or an ensemble."""
