"""Inference, sweeps, estimators, intervals and cost."""
