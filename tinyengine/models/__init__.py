"""The models, written out in plain PyTorch, and the code that loads their weights."""
