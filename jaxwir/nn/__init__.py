"""The networks as their papers define them: ordinary NNX on NHWC arrays."""
