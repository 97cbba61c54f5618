"""Every command keeps the flags and presets that the release's manual shows. New ones may be added."""

import json
from pathlib import Path

import pytest

from tests import helpers
from tests.helpers import ROOT
from tests.release import probes

EXPECTED = json.loads((Path(__file__).parent / "commands.json").read_text())
PRESETS = [(command, preset) for command in EXPECTED for preset in EXPECTED[command]["presets"]]
CHANGELOG = (ROOT / "docs" / "CHANGELOG.md").read_text()
# The flags that have been removed, each with an upgrade step.
REMOVED = {"ppo": ["corrected"], "a3c": ["corrected"]}


def text(value):
    return ",".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def defaults(command):
    needed = dict(argument.removeprefix("--").split("=") for argument in EXPECTED[command]["needs"])
    flags = EXPECTED[command]["flags"]
    return {name: flag["default"] for name, flag in flags.items() if name not in REMOVED.get(command, ())} | needed


@pytest.mark.parametrize(("command", "name"), [(command, name) for command in REMOVED for name in REMOVED[command]])
def test_a_removed_flag_has_an_upgrade_step_and_still_opens_in_a_released_flags_txt(command, name, tmp_path):
    assert any(f"`--{name}`" in line and f"`{command}`" in line for line in CHANGELOG.splitlines())
    assert f"has no flag --{name}" in helpers.tfdist(command, f"--{name}=True", status=2).err
    (tmp_path / "flags.txt").write_text(f"# tfdist {command} --flagfile=flags.txt\n--{name}=True\n--seed=3\n")
    assert probes.parsed(command, f"--flagfile={tmp_path}/flags.txt").seed == 3


@pytest.mark.parametrize("command", EXPECTED)
def test_flags_keep_their_names_and_a_new_default_has_an_upgrade_step(command):
    found = probes.values(probes.parsed(command, *EXPECTED[command]["needs"]), defaults(command))
    for name, default in defaults(command).items():
        assert found[name] == default or f"`--{name}`" in CHANGELOG, name
    spelt_out = probes.parsed(command, *(f"--{name}={text(value)}" for name, value in defaults(command).items()))
    assert probes.values(spelt_out, defaults(command)) == defaults(command)


@pytest.mark.parametrize("command", EXPECTED)
def test_aliases_and_choices_are_still_accepted(command):
    needs = EXPECTED[command]["needs"]
    for name, flag in EXPECTED[command]["flags"].items():
        for alias in flag.get("aliases", ()):
            value = not flag["default"] if isinstance(flag["default"], bool) else flag.get("choices", [3])[-1]
            by_alias, by_name = (probes.parsed(command, *needs, f"--{word}={value}") for word in (alias, name))
            assert getattr(by_alias, name) == getattr(by_name, name) != flag["default"], alias
        for choice in flag.get("choices", ()):
            assert choice in getattr(probes.parsed(command, *needs, f"--{name}={choice}"), name), name


@pytest.mark.parametrize(("command", "preset"), PRESETS)
def test_a_preset_still_sets_what_it_did(command, preset):
    expected = EXPECTED[command]["presets"][preset]
    assert probes.values(probes.parsed(command, f"--preset={preset}"), expected) == expected


@pytest.mark.parametrize("command", ["thought_game", "source_game", "async_q", "unreal", "dl2"])
def test_the_original_preset_gives_what_the_plain_command_gave(command):
    expected = defaults(command) | EXPECTED[command]["resolved"]
    for folder in ("run_dir", "checkpoint_dir", "log_file"):
        expected.pop(folder, None)
    assert probes.values(probes.settled(command, "--preset=original"), expected) == expected
    assert probes.settled(command).corrected
