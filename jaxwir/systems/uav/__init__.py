"""A drone that chooses image blocks by REINFORCE, and sends them by compressed sensing."""
