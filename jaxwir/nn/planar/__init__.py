"""The layout of feature maps on a CPU. `maps.Planar` is all that the rest of jaxwir uses."""
