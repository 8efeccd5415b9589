"""From options to a runner: settle "auto", check the fast paths, and size the KV cache."""
