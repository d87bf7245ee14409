"""Stages, the compiled step, optimisers and REINFORCE."""
