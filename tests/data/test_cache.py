import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gon.data import cache, read
from gon.utils.files import get_cache_directory
from tests.data.samples import GRAY, save_image


def count_entries():
    return len(list(get_cache_directory().rglob("*.bin")))


def test_directory_is_decoded_once_per_modification(monkeypatch):
    save_image("images/a.bmp", GRAY, "RGB")
    first, stat = read("images"), Path("images/a.bmp").stat()
    with monkeypatch.context() as patch:
        patch.setattr("gon.data.reader.list_pages", None)
        assert read("images").source_format == first.source_format
        np.testing.assert_array_equal(read("images").take_raw(), GRAY[None, None])
    save_image("images/a.bmp", 255 - GRAY, "RGB")
    os.utime("images/a.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(read("images").take_raw()[0, 0], 255 - GRAY)
    assert count_entries() == 1


def test_deleted_and_oldest_entries_are_pruned(monkeypatch):
    for name in "abcd":
        save_image(f"{name}/0.png", GRAY)
    read("a")
    shutil.rmtree("a")
    read("b")
    assert count_entries() == 1
    monkeypatch.setattr(cache, "MAX_BYTES", GRAY.size)
    read("c")
    read("d")
    assert count_entries() == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_cache_is_private():
    root = get_cache_directory() / "folders"
    root.mkdir(parents=True)
    root.chmod(0o755)
    save_image("images/a.png", GRAY)
    read("images")
    modes = [path.stat().st_mode & 0o777 for path in (root, *root.glob("[!.]*"))]
    assert modes == [0o700, 0o600, 0o600]


def test_12_bit_data_in_16_bit_png_keeps_its_depth():
    levels = 16 * GRAY.astype(np.uint16) + 1
    save_image("images/a.png", levels)
    for signals in read("images"), read("images"), read("images/a.png"):
        assert signals.bits == 16
        np.testing.assert_array_equal((65535 * signals.take()[0, 0]).round(), levels)
