"""Paged attention: the metadata that describes a flat batch, and one file per back end."""
