import os
import stat
import sys
from pathlib import Path

import pytest

import gon
from gon.utils.files import open_atomic


def test_failed_write_keeps_old_file():
    Path("file").write_text("old")
    with (
        pytest.raises(gon.GonError, match="cannot write file: No space"),
        open_atomic(Path("file")) as file,
    ):
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file": "old"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_replaced_file_keeps_its_mode(mode):
    path = Path("file")
    path.write_text("old")
    path.chmod(mode)
    with open_atomic(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode  # before it holds any data
        file.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
