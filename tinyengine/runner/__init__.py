"""Turns a plan into tensors, runs the model on them, and returns the sampled tokens."""
