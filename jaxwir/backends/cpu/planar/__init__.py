"""The layout of feature maps on a CPU, and their convolutions and reductions in it."""
