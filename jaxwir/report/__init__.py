"""The page frame, tables and figure style that all systems share. Nothing here imports JAX."""
