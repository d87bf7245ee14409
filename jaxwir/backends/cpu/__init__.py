"""Forms for CPUs: a few images at a time in the cache, with convolutions as matrix products."""
