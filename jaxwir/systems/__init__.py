"""One package for each paper. Its `run.Run` opens a workdir, and `Run.Assembly` builds the model and its stages."""
