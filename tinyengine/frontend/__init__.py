"""Between a caller and the engine: prompts, text, concurrent calls and progress."""
