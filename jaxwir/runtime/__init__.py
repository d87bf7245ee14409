"""Devices, hosts, caches, and models as pure functions."""
