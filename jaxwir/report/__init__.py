"""Tables, figures and the report page. Nothing here imports JAX."""
