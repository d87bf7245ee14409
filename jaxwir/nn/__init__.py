"""Layers, backbones and codecs, as Flax NNX modules."""
