"""`tinyengine bench`: speed and memory, measured beside other engines on the same machine."""
