import shutil

import pytest


@pytest.fixture
def copy_of(toy, tmp_path_factory):
    """copy_of(family, **config) is a toy checkpoint whose files a test may change."""

    def make(family="llama", **overrides):
        return shutil.copytree(toy(family, **overrides), tmp_path_factory.mktemp("copy") / "toy")

    return make


@pytest.fixture
def folder(copy_of):
    return copy_of()
