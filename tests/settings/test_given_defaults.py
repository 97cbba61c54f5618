"""A flag that is given with its default value counts as given."""

import json

import pytest

from tests.legacy import legacy
from tfdist import UserError
from tfdist.async_q.config import AsyncQConfig
from tfdist.cluster import spec
from tfdist.settings import arguments
from tfdist.thought_sc2.source_game.trainer import SourceGame


def cluster(*argv):
    line = arguments.parse(AsyncQConfig, argv, "async_q")
    return spec.resolve(line.settings, line.sources)


@pytest.fixture
def second_worker(monkeypatch):
    described = {"cluster": {"ps": ["a:1"], "worker": ["b:1", "c:1"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(described))


def test_a_task_index_of_0_may_not_contradict_tf_config(second_worker):
    assert cluster().me.host == cluster("--task_index=1").me.host == "c"
    with pytest.raises(UserError, match="index means --task_index=1"):
        cluster("--task_index=0")


def test_hosts_that_equal_their_defaults_win_over_tf_config(second_worker):
    assert cluster("--job_name=worker").me.host == "c"
    assert cluster("--job_name=worker", f"--ps_hosts={AsyncQConfig.ps_hosts}").me.port == 2223


def test_hosts_that_equal_their_defaults_shape_a_local_cluster():
    listed = cluster(f"--worker_hosts={AsyncQConfig.worker_hosts}", "--num_workers=5", "--open_ports")
    assert [task.port for task in listed.workers] == [2223, 2224]


@pytest.mark.parametrize(("argv", "warns"), [([], True), (["--act_space_add=5"], False)])
def test_a_transfer_from_2019_warns_unless_its_additions_were_chosen(argv, warns, capsys):
    path = legacy("thought_game/20190121-212908_mini")
    line = arguments.parse(SourceGame.config_class, [f"--restore_model_path={path}", *argv], "source_game")
    SourceGame.derive(line.settings, SourceGame.warm_start(line.settings), line.sources)
    assert ("--preset=2019" in capsys.readouterr().err) == warns
