from pathlib import Path

import pytest

from tests.helpers import save_image, to_uint8


@pytest.fixture
def files(digits):
    """Five digits as PNG files in set/. The third is inverted."""
    for index, digit in enumerate(to_uint8(digits[:5])):
        save_image(f"set/{index}.png", 255 - digit if index == 2 else digit)
    return sorted(Path("set").iterdir())
