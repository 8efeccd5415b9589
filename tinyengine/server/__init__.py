"""An OpenAI-compatible server. Importing its modules needs the `serve` extra."""
