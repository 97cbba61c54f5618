"""Every command keeps the release's flags, and every preset its meaning. New ones may be added."""

import json
import typing
from pathlib import Path

import pytest

from tests.release import probes

EXPECTED = json.loads((Path(__file__).parent / "commands.json").read_text())
PRESETS = [(command, preset) for command in EXPECTED for preset in EXPECTED[command]["presets"]]


def text(value):
    return ",".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def defaults(command):
    needed = dict(argument.removeprefix("--").split("=") for argument in EXPECTED[command]["needs"])
    return {name: flag["default"] for name, flag in EXPECTED[command]["flags"].items()} | needed


@pytest.mark.parametrize("command", EXPECTED)
def test_flags_keep_their_names_types_and_defaults(command):
    config = probes.parsed(command, *EXPECTED[command]["needs"])
    found, types = probes.values(config, defaults(command)), typing.get_type_hints(type(config))
    for name, default in defaults(command).items():
        assert set(probes.type_names(types[name])) >= set(EXPECTED[command]["flags"][name]["type"]), name
        # A trainer may leave a default open until it knows the environment; the presets' test checks the outcome.
        assert found[name] == default or (found[name] is None and command in probes.TRAINERS), name
    spelt_out = probes.parsed(command, *(f"--{name}={text(value)}" for name, value in defaults(command).items()))
    assert probes.values(spelt_out, defaults(command)) == defaults(command)


@pytest.mark.parametrize("command", EXPECTED)
def test_aliases_and_choices_are_still_accepted(command):
    needs = EXPECTED[command]["needs"]
    for name, flag in EXPECTED[command]["flags"].items():
        for alias in flag.get("aliases", ()):
            value = not flag["default"] if flag["type"] == ["bool"] else 3
            by_alias, by_name = (probes.parsed(command, *needs, f"--{word}={value}") for word in (alias, name))
            assert getattr(by_alias, name) == getattr(by_name, name) != flag["default"], alias
        for choice in flag.get("choices", ()):
            assert choice in getattr(probes.parsed(command, *needs, f"--{name}={choice}"), name), name


@pytest.mark.parametrize(("command", "preset"), [*((command, "") for command in EXPECTED), *PRESETS])
def test_settings_resolve_as_they_did(command, preset):
    expected = defaults(command) | EXPECTED[command]["resolved"] | EXPECTED[command]["presets"].get(preset, {})
    expected.pop("run_dir", None)
    if "Vizdoom" in str(expected.get("env_name")):
        pytest.importorskip("vizdoom")
    argv = [preset] if preset else EXPECTED[command]["needs"]
    assert probes.values(probes.settled(command, *argv), expected) == expected
