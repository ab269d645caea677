"""Devices, sharding and collectives, on one host or several."""
