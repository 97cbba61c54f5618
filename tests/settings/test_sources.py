"""The order of precedence, and the rules through which other code derives defaults."""

import ast
import dataclasses
import pickle

import pytest

from tests.helpers import ROOT
from tfdist import UserError
from tfdist.settings import Settings, Sources, flag, sticky


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    rate: float = flag(0.1, "Kept by a resume.")
    width: int = flag(8, "Weights depend on it.", sticky=True)
    port: int = flag(0, "Of one launch.", per_task=True)
    inputs: int = sticky(0)
    seen: int = 0


STORED = {"rate": 0.2, "width": 16, "port": 5, "inputs": 3, "seen": 7, "of_another_version": 1}


def test_given_wins_over_stored_and_stored_over_defaults():
    sources = Sources(Config, given={"rate": 0.1}, defaults={"width": 4, "port": 9})
    assert sources.resolve() == Config(width=4, port=9)
    assert sources.over(STORED, same_run=True).resolve() == Config(rate=0.1, width=16, port=9, inputs=3, seen=7)
    assert Sources(Config).over(STORED).resolve() == Config(width=16, inputs=3)


def test_settings_keep_no_trace_of_their_sources():
    given, stored = Sources(Config, {"width": 16}).resolve(), Sources(Config).over({"width": 16}).resolve()
    assert pickle.dumps(given) == pickle.dumps(stored) == pickle.dumps(Config(width=16))


@pytest.mark.parametrize(
    ("rule", "port"),
    [({}, 1), ({"when": "rate"}, 1), ({"when": "width"}, 0), ({"unless": ["width"]}, 0), ({"unless": ["seen"]}, 1)],
)
def test_a_derived_default_yields_to_what_is_given_or_stored(rule, port):
    sources = Sources(Config, {"rate": 0.1}).over({"width": 8})
    assert sources.fill(sources.resolve(), **rule, rate=0.5, width=32, port=1) == Config(port=port)


def test_only_a_given_flag_is_refused():
    sources = Sources(Config, {"rate": 0.1}).over({"width": 16})
    assert sources.require(sources.resolve(), {"width": 32, "rate": 0.1}, "it has").width == 32
    with pytest.raises(UserError, match=r"it has --rate=0\.3\. Say the same"):
        sources.require(sources.resolve(), {"rate": 0.3}, "it has")
    with pytest.raises(UserError, match="--rate is for another command"):
        sources.refuse(["width", "rate", "port"], "is for another command")


def test_no_module_outside_settings_asks_which_flags_were_given():
    asking = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "tfdist").rglob("*.py")
        if path.parent.name != "settings"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("given", "_settled", "_inherited", "using_default_value")
    ]
    assert not asking
