"""Small helpers that any layer may use: progress bars, signals and forks."""
