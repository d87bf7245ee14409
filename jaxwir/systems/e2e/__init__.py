"""A split classifier with a learned codec, over a fading channel."""
