"""Experiments of many runs: repeated seeds, cross-validation and sweeps, with their statistics and their ensemble.

A trial, which the public API calls a member, is one run. A candidate is one configuration in a sweep.
"""
