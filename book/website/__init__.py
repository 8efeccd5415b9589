"""The Sphinx extensions that `conf.py` loads."""
