"""The forward passes."""
