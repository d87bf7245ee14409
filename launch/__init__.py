"""Starting a config on a Cloud TPU, a GPU VM or Slurm. It is installed as `jaxwir.launch`."""
