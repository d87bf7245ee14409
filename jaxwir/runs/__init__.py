"""The workdir, its checkpoints and migrations, the training loop, and a finished run."""
