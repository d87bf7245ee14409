"""Forms for GPUs and TPUs: whole batches, XLA's own convolutions, and as few passes over memory as it allows."""
