import signal
import sys

import pytest

from tests.helpers import skip_without_build, start_python, stop_process


@pytest.mark.parametrize(
    ("version", "module", "expected_skip"),
    [
        ((3, 14, 0), "not_installed", False),
        ((3, 15, 0), "not_installed", True),
        ((3, 15, 0), "torch", False),
    ],
)
def test_missing_build_skips_only_from_python_3_15(monkeypatch, version, module, expected_skip):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        mark = skip_without_build(module)
    assert mark.args == (expected_skip,)
    assert mark.kwargs["reason"].startswith(f"{module} has no build")


IGNORE_SIGTERM = """
import signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("ready", file=sys.stderr, flush=True)
time.sleep(60)
"""


def test_process_that_ignores_sigterm_is_killed():
    process = start_python("-c", IGNORE_SIGTERM)
    assert process.stderr.readline() == "ready\n"
    stop_process(process, timeout=0.1)
    assert process.returncode == -signal.SIGKILL
