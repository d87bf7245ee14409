"""Data sets: readers that end in uint8 arrays, and batches on the device."""
