"""Files, buckets, tables, packets and progress. Nothing here imports JAX."""
