"""Indexes, the edge server, and exported bundles."""
