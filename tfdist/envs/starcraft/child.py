"""The process that holds pysc2 and one StarCraft II for a `StarCraftEnv`.

pysc2 4.0 needs protobuf's pure-Python implementation, which would cripple TensorFlow, and cannot be imported on Python
3.11 without a patch to `random`.
"""

import contextlib
import os
import random
import socket
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from absl import flags

from tfdist.envs.starcraft.settings import StarCraftSettings
from tfdist.errors import UserError


def import_pysc2() -> None:
    """Imports pysc2 with its repairs. Nothing may have imported protobuf yet."""
    os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
    # The window for people is never opened, and would bring pygame, SciPy and an unmaintained video library.
    sys.modules["pysc2.lib.renderer_human"] = types.ModuleType("renderer_human")
    # pysc2 shuffles its colours with an argument that Python 3.11 has removed, and their order does not matter.
    with mock.patch.object(random, "shuffle"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import pysc2.env.sc2_env  # noqa: F401
    flags.FLAGS.mark_as_parsed()


@contextlib.contextmanager
def running_match(fields: dict[str, Any]) -> Iterator[Any]:
    """A `Match` with these `StarCraftSettings`, whose game ends with the block."""
    settings = StarCraftSettings.from_dict(fields)
    try:
        import_pysc2()
    except ImportError as error:
        raise UserError(f'pysc2 cannot be imported ({error}). Run pip install ".[sc2]" in the tfdist folder.') from None
    import portpicker
    from pysc2.lib.sc_process import SC2LaunchError

    from tfdist.envs.starcraft import match

    # Left to itself, pysc2 looks for a port by listening on every interface, and would reach the game through a proxy.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        portpicker.add_reserved_port(probe.getsockname()[1])
    os.environ["no_proxy"] = "127.0.0.1"
    try:
        game = match.launch(settings)
    except (SC2LaunchError, FileNotFoundError, ValueError, RuntimeError) as error:  # A missing game, version or map.
        raise UserError(f"StarCraft II cannot be started: {error}") from None
    with game:
        yield match.Match(game, settings)
