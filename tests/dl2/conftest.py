"""The reference data that several DL2 tests read."""

import json

import pytest

from tests.legacy import legacy


@pytest.fixture
def speed_file():
    return str(legacy("dl2/config_speed.txt"))


@pytest.fixture
def recorded_episodes():
    return json.loads(legacy("dl2/episode.json").read_text())
