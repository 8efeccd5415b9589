"""Splits the layers over processes, and keeps one plan in flight for each of them."""
