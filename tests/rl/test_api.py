"""docs/api.md lists every public name, and each signature on it is the code's."""

import functools
import inspect
import re
import subprocess
import sys

import pytest

import tfdist
from tests.helpers import ROOT

# A row of a table begins with a dotted name, and its parameters if it is called.
ROWS = re.findall(r"^\| `((?:tfdist|rl|nn)\.[\w.]+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def signature(thing):
    """As the page writes it: without annotations and `self`, and with `...` for a default that is no literal."""
    parameters = []
    for parameter in inspect.signature(thing).parameters.values():
        is_literal = isinstance(parameter.default, int | float | str | tuple | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


@pytest.mark.parametrize("package", ["tfdist", "rl", "nn"])
def test_the_page_has_exactly_the_public_names(package):
    listed = {name.split(".")[1] for name, _ in ROWS if name.startswith(f"{package}.")}
    assert listed == set(getattr(tfdist, package, tfdist).__all__)


def test_each_signature_is_the_codes():
    things = {name: functools.reduce(getattr, name.removeprefix("tfdist.").split("."), tfdist) for name, _ in ROWS}
    called = {name: parameters for name, parameters in ROWS if parameters or inspect.isroutine(things[name])}
    assert called == {name: signature(things[name]) for name in called}


def test_naming_the_package_rl_does_not_import_tensorflow():
    code = "import sys, tfdist.rl; assert 'Collector' in dir(tfdist.rl) and 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
