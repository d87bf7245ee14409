"""Studies: grids of e2e runs that share their stages, and the figures that compare them."""
