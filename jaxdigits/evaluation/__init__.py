"""Metrics, predictions and submissions, computed from model outputs on the host."""
