"""Compare the engine's tokens with those of transformers."""
