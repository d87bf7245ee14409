"""One module for each paper: its model and its objectives, with no training loop."""
