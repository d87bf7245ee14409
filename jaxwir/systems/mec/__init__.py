"""CNN image retrieval on an edge server."""
