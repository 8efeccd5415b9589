import pytest


@pytest.fixture
def llm(make_llm):
    """The toy with a CPU's default options, since a faster default is what breaks a promise."""
    return make_llm(dtype="auto")
