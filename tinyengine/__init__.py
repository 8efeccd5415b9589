"""A small, readable LLM inference engine with a hash-verified 16-step mega-step loop."""

from tinyengine import trace
from tinyengine.completion import Completion, output_hash
from tinyengine.config import SamplingParams
from tinyengine.frontend.shortcut import generate, release
from tinyengine.llm import LLM

__all__ = ["LLM", "Completion", "SamplingParams", "generate", "output_hash", "release", "trace"]
