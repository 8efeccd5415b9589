"""The command line: `tinyengine generate`, `verify` and `bench`."""
