"""Exporting models to formats that run without jaxdigits."""
