import shutil

import pytest

import gon
from tests.helpers import ROOT


@pytest.fixture
def codec():
    """A small codec of RGB images, in the directory `codec`."""
    shutil.copytree(ROOT / "tests/stored/format-2/codec-pictures", "codec")
    return gon.load("codec")
