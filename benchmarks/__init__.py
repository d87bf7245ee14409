"""jaxwir timed beside PyTorch. Not part of the wheel."""
