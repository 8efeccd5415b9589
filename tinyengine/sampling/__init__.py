"""What happens to logits before a token is drawn, and the sampling options as tensors.

In order: `runner/logits_processors.py`, then `adjust.py`, and then the draw, in
`kernels/*/sampler.py`.
"""
