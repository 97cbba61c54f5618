"""Looks at a command's settings and fresh weights without running it. The only use of internals in this folder."""

import json
import tempfile
import types
from unittest import mock

import numpy as np
import pytest

import tfdist
from tests import helpers
from tfdist import cli

TRAINERS = {"thought_game", "source_game", "ppo", "a3c", "async_q", "unreal", "dl2"}


class _Caught(BaseException):
    """Carries what a probe found out of the command."""


def _catch(*arguments, **_):
    raise _Caught(*arguments)


def command_line(command, *argv):
    """The sources of the settings that the command would run with."""
    entry = cli.COMMANDS[command]
    with mock.patch.object(entry, "run", _catch), pytest.raises(_Caught) as caught:
        helpers.tfdist(command, *entry.positional, *argv)
    return caught.value.args[0].sources


def parsed(command, *argv):
    """The settings as the command line gives them."""
    return command_line(command, *argv).resolve()


def resolved(command, *argv):
    """A trainer's class, and the settings that it is built with in a new folder."""
    in_process = ["--num_workers=0", "--num_threads=1"]
    patch = mock.patch.object(tfdist.System, "__init__", _catch)
    with tempfile.TemporaryDirectory() as folder, patch, pytest.raises(_Caught) as caught:
        helpers.tfdist(command, *argv, *in_process, f"--run_dir={folder}")
    system, config = caught.value.args
    return type(system), config


def settled(command, *argv):
    """The settings that any command works with."""
    flags = parsed(command, *argv)
    if command not in TRAINERS:
        return flags
    # The command `dl2` also takes the flags of a second system, which this one does not have.
    return types.SimpleNamespace(**flags.as_dict() | resolved(command, *argv)[1].as_dict())


def values(config, names):
    """Those settings as JSON holds them."""
    return json.loads(json.dumps({name: getattr(config, name) for name in names}))


def fresh_weights(command, *argv):
    """Two numbers for each initial weight, which unlike a hash survive another machine's rounding."""
    system, config = resolved(command, *argv)
    fingerprints = {}
    for group in system.groups(config):
        for name, array in group.weights.items():
            numbers = np.asarray(array, np.float64).ravel()
            fingerprints[name] = [float(np.linalg.norm(numbers)), float(numbers @ np.cos(np.arange(numbers.size)))]
    return fingerprints
