"""A small, readable LLM inference engine with a hash-verified 16-step mega-step loop."""

from tinyengine.utils import forks  # noqa: F401 (it must be imported before PyTorch is)

# isort: split
from tinyengine import trace
from tinyengine.config import SamplingParams
from tinyengine.frontend.completion import Completion, output_hash
from tinyengine.llm import LLM
from tinyengine.shortcut import generate, release

__version__ = "0.2.0"
__all__ = ["LLM", "Completion", "SamplingParams", "generate", "output_hash", "release", "trace"]
