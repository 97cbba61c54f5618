"""The originals' settings files as flagfiles."""

import pytest

from tfdist import UserError
from tfdist.dl2.config import DL2Config
from tfdist.settings import arguments
from tfdist.unreal.config import UnrealConfig

PARAMETERS = """\
import os
open("ran", "w")
np_seed = 7
NUM_AGENTS = 3
TRAINING_MODE = "SL"
if TRAINING_MODE == "RL" or NUM_AGENTS > 5:
\tLEARNING_RATE = 0.1
elif not NUM_AGENTS is None:
\tLEARNING_RATE = 1 / 50  # mine
MINI_BATCH_SIZE = 256/NUM_AGENTS
TOT_NUM_STEPS = 2 * 10**4
ADJUST_LR_STEPS = [40, 50]
JOB_LEN_PATTERN = "Ali_Trace"
INPUTS_GATE = [("TYPE", True), ("STAY", False)]
INPUTS_GATE.append(("PS", True))
assert NUM_AGENTS < 9
VAL_INTERVAL = 5
VAL_INTERVAL = len(os.listdir())
VAL_DATASET = 9 / 0
ACTION_DIM = 61
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def parse(name, text, *argv):
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        settings_class, command = (UnrealConfig, "unreal") if name == "constants.py" else (DL2Config, "dl2")
        return arguments.parse(settings_class, argv or [f"--flagfile={name}"], command).settings

    monkeypatch.chdir(tmp_path)
    return parse


def test_a_module_is_followed_and_never_run(read, tmp_path, capsys):
    assert read("parameters.py", PARAMETERS) == DL2Config(
        seed=7,
        num_agents=3,
        training_mode="SL",
        learning_rate=0.02,
        mini_batch_size=85,
        tot_num_steps=20_000,
        adjust_lr_steps=(40, 50),
        inputs_gate=("TYPE", "PS"),
    )
    assert not (tmp_path / "ran").exists()
    err = capsys.readouterr().err
    assert "derived: import os, line 2, VAL_INTERVAL, VAL_DATASET." in err
    assert "does not set --val_interval, --val_dataset." in err
    assert "no flag of this command: ACTION_DIM." in err
    assert "Ali_Trace" in err
    assert "is not used" not in err
    read("parameters.py", PARAMETERS, "--seed=1")
    assert "parameters.py is here and is not used" in capsys.readouterr().err


def test_another_programs_module_is_not_mentioned(read, capsys):
    read("constants.py", "PLANCK = 6.6e-34", "--gamma=0.9")
    assert not capsys.readouterr().err


def test_dl2s_table_reads_back(read):
    config = DL2Config(learning_rate=3e-4, model_dir="my models/", adjust_lr_steps=(4,), inputs_gate=("TYPE", "PS"))
    table = "\n".join(f"{name.upper():<29} {getattr(config, name)!s:<100}\n" for name in config.flags())
    assert read("rl_model.config", table) == config
    assert read("mine.config", "--num_agents=2").num_agents == 2


@pytest.mark.parametrize(
    ("lines", "env_type"),
    [("ENV_NAME = 'DebugMaze'", "maze"), ("ENV_NAME = 'Pong-v0'", "gym"), ("ENV_TYPE = 'lab'\nENV_NAME = 'x'", "lab")],
)
def test_unreals_constants(read, lines, env_type):
    config = read("constants.py", f"{lines}\nMAX_TIME_STEP = 5 * 10**5\nUSE_GPU = False\n")
    assert (config.env_type, config.max_time_step, config.device) == (env_type, 500_000, "cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [("GAMMA = 0.9\nGAMMA = = 1", "constants.py, line 2"), ("OTHER = 1", "sets none"), ("GAMMA = 2", "at most 1")],
)
def test_a_bad_module_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read("constants.py", text)


@pytest.mark.parametrize(
    "lines",
    [
        "A = 9**9**9",
        "A = 10\n" + "A *= A\n" * 40,
        "A = 'ab'\n" + "A += A\n" * 40,
        "A = [1]\n" + "A = [A, A]\n" * 40,
        "A = [1]\n" + "A.append(A)\n" * 40,
        "A = 1e999 / 1e999",
    ],
    ids=range(6),
)
def test_a_value_that_grows_is_refused_with_its_line(read, lines):
    with pytest.raises(UserError, match=r"parameters.py, line \d+: a value is too large"):
        read("parameters.py", f"NUM_AGENTS = 3\n{lines}\nMINI_BATCH_SIZE = A")


def test_a_list_that_a_call_changes_is_not_taken_as_it_was(read, capsys):
    config = read("parameters.py", "NUM_AGENTS = 3\nADJUST_LR_STEPS = [1, 2]\nADJUST_LR_STEPS.remove(2)")
    assert (
        config.adjust_lr_steps == DL2Config.adjust_lr_steps
        and "does not set --adjust_lr_steps" in capsys.readouterr().err
    )
