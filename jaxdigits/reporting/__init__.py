"""Figures, model summaries and the HTML report."""
