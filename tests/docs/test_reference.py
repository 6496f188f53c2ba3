import doctest
import inspect
from pathlib import Path

import pytest

import gon
from docs import reference
from tests.helpers import needs_constriction

CALLS = reference.get_public_calls()
EXAMPLES = [
    pytest.param(name, marks=needs_constriction if "compress(" in call.__doc__ else ())
    for name, call in CALLS.items()
    if ">>>" in call.__doc__
]


def test_page_is_current():
    is_current = reference.PAGE.read_text("utf-8") == reference.format_page()
    assert is_current, "run python -m docs.reference"


def test_every_export_is_on_the_page():
    calls = {name for name in gon.__all__ if not inspect.ismodule(getattr(gon, name))}
    omitted = {name for name in calls if f"gon.{name}" not in CALLS}
    assert omitted == {"GonError", "Diverged", "Prior"}


def test_entry_shows_undocumented_arguments_and_options():
    def function(first: int, second: str = "a", *, loss=len, **options) -> None:
        """Takes (N, *size) and `*args`.

        Args:
            first: Either a | b,
                or c.

        Options:
            steps: How many.
        """

    assert reference.format_entry("f", function).split("\n\n")[2:] == [
        r"Takes (N, \*size) and `*args`.",
        "| Argument | Meaning |\n| --- | --- |\n| `first` | Either a \\| b, or c. |",
        "| Option | Meaning |\n| --- | --- |\n| `steps` | How many. |\n",
    ]
    assert reference.format_signature("f", function).startswith("f(first, second='a', *, loss=")


def test_documented_arguments_exist():
    for name, call in CALLS.items():
        documented = reference.ENTRY_NAME.findall(
            reference.parse_sections(call.__doc__).get("Args", "")
        )
        assert set(documented) <= inspect.signature(call).parameters.keys(), name


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_gives_its_documented_output(name, digits_run, monkeypatch):
    monkeypatch.setattr(gon.Decoder, "registry", dict(gon.Decoder.registry))
    Path("runs").mkdir()
    Path("runs/digits").symlink_to(digits_run)
    namespace = {}
    exec(reference.SETUP, namespace)
    docstring = inspect.getdoc(CALLS[name])
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, None)
    assert not doctest.DocTestRunner().run(test).failed
