"""`tfdist source_game` and `tfdist evaluate`, as a user runs them."""

import numpy as np
import pytest

from tests.helpers import events, metrics, restore_with_tf1, save_with_tf1, tfdist
from tests.legacy import legacy
from tfdist import UserError, load_checkpoint
from tfdist.checkpoint import write
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT
from tfdist.settings import Sources, arguments
from tfdist.thought_sc2 import network
from tfdist.thought_sc2.config import ThoughtGameConfig
from tfdist.thought_sc2.legacy import RETURN_TAG, WIN_RATE_TAG
from tfdist.thought_sc2.network import CONTROLLER, POLICY, RESNET
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.source_game.trainer import SourceGame
from tfdist.training import startup

FIRST, OUTPUT = f"{CONTROLLER}/DenseLayer1/weights", f"{CONTROLLER}/output/weights"
ADDED_INPUTS, ADDED_ACTIONS = f"{CONTROLLER}/DenseLayer3/weights", f"{CONTROLLER}/output/add_output_layer/weights"
MOMENT = f"MiniPolicyNN/PPO/{FIRST}/Adam"
QUIZ = "tests.thought_sc2.source_game.own_games:Quiz-v0"


def train(run_dir, *flags, status=0):
    small = ["--preset=stand_in", "--num_workers=0", "--num_threads=1", "--num_for_update=4", "--parallel=2"]
    return tfdist("source_game", *small, f"--run_dir={run_dir}", *flags, status=status)


def old_checkpoint(prefix, config, value):
    """As an original writes it, with `value` in every weight."""
    arrays = {name: np.full_like(array, value) for name, array in network.initial_weights(config).items()}
    arrays |= {MOMENT: arrays[FIRST], "global_step": np.int32(15_000)}
    return save_with_tf1(prefix, arrays).parent


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    return old_checkpoint(tmp_path_factory.mktemp("mini") / "mini", ThoughtGameConfig(use_sep_net=True), 0.01)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = old_checkpoint(tmp_path_factory.mktemp("source") / "mini", SourceGameConfig(), 0.02)
    return old_checkpoint(folder / "latest", SourceGameConfig(), 0.03)


def start(path, **settings):
    """The settings and the checkpoint that a run would start from."""
    sources = Sources(SourceGameConfig, {"restore_model_path": str(path), **settings})
    checkpoint = SourceGame.warm_start(sources.resolve())
    system = SourceGame(startup.settle(SourceGame, sources, checkpoint))
    return system.config, system.restore(checkpoint, resuming=False)


def loaded(checkpoint, name, value):
    return name in checkpoint.arrays and bool((checkpoint.arrays[name] == np.float32(value)).all())


@pytest.mark.parametrize("partial", [True, False])
def test_a_transfer_loads_the_policy_and_nothing_else(mini, partial):
    config, checkpoint = start(mini, partial_restore=partial, add_image=True)
    assert (config.use_sep_net, config.ob_space_add, config.act_space_add, config.add_image) == (True, 4, 5, True)
    assert loaded(checkpoint, FIRST, 0.01) and loaded(checkpoint, network.old_name(FIRST), 0.01)
    assert loaded(checkpoint, OUTPUT, 0.01) == partial
    assert 0 < abs(checkpoint.arrays[ADDED_ACTIONS]).max() <= 0.002
    assert MOMENT not in checkpoint.arrays and checkpoint.state["minibatches"] == 0


def test_a_transfer_goes_on_with_scaled_inputs_and_draws_small_additions(mini, tmp_path):
    settings = ThoughtGameConfig(use_sep_net=True, scale_inputs=True).as_dict()
    write(load_checkpoint(mini).replace(path=tmp_path / "mini", command="thought_game", settings=settings))
    assert not start(tmp_path, scale_inputs=False)[0].scale_inputs
    assert start(tmp_path, restore_to="mini")[0].max_agent_steps == 18_000
    config, checkpoint = start(tmp_path)
    assert (config.scale_inputs, config.max_agent_steps) == (True, 18_000)
    assert checkpoint.arrays[FIRST][3, 0] == np.float32(0.01 * 512)
    assert 0.001 < abs(checkpoint.arrays[ADDED_INPUTS]).max() <= 0.002


def test_a_transfer_says_when_it_leaves_trained_additions_out(source, capsys):
    assert not loaded(start(source)[1], ADDED_INPUTS, 0.02)
    assert "--restore_from=source" in capsys.readouterr().err


def test_an_image_without_added_inputs_is_a_transfer_without_a_tower(mini):
    config, checkpoint = start(mini, ob_space_add=0, act_space_add=0, add_image=True)
    assert not config.add_image and MOMENT not in checkpoint.arrays


@pytest.mark.parametrize("settings", [{"ob_space_add": 0, "act_space_add": 0}, {"restore_to": "mini"}])
def test_without_additions_everything_is_loaded(mini, settings):
    config, checkpoint = start(mini, **settings)
    assert (config.ob_space_add, config.act_space_add) == (0, 0)
    assert loaded(checkpoint, MOMENT, 0.01) and checkpoint.state["minibatches"] == 15_000


@pytest.mark.parametrize(("latest", "value"), [(False, 0.02), (True, 0.03)])
def test_from_the_real_game_everything_is_loaded(source, latest, value):
    _, checkpoint = start(source, restore_from="source", load_latest=latest)
    assert all(loaded(checkpoint, name, value) for name in (FIRST, ADDED_INPUTS, ADDED_ACTIONS, MOMENT))


def test_restores_that_cannot_be_meant(mini, source):
    with pytest.raises(UserError, match="no `latest`"):
        start(mini, load_latest=True)
    with pytest.raises(UserError, match="--use_sep_net=True"):
        start(mini, use_sep_net=False)
    with pytest.raises(UserError, match="--add_image=False"):
        start(source, restore_from="source", add_image=True)


def test_a_transfer_does_not_make_up_for_a_missing_layer(mini, tmp_path):
    arrays = {name: array for name, array in load_checkpoint(mini).arrays.items() if name != OUTPUT}
    broken = save_with_tf1(tmp_path / "old" / "mini", arrays)
    assert f"Missing: {OUTPUT}" in train(tmp_path / "run", f"--restore_model_path={broken}", status=2).err


@pytest.fixture(scope="module")
def run(mini, tmp_path_factory):
    """A frozen transfer of two iterations, resumed for a third with no flag about the game."""
    run_dir = tmp_path_factory.mktemp("run")
    train(run_dir, f"--restore_model_path={mini}/", "--freeze_head", "--max_iters=2", "--difficulty=3")
    again = ["--num_workers=0", "--num_threads=1", "--num_for_update=4", "--freeze_head", "--max_iters=3"]
    assert "Win rate: best" in tfdist("source_game", f"--run_dir={run_dir}", *again).out
    return run_dir


@pytest.mark.slow
def test_a_resumed_run_keeps_its_game_and_its_falling_rate(run):
    lines = metrics(run)
    assert [(line["step"], line["games"], line["difficulty"]) for line in lines] == [(0, 4, 3), (1, 8, 3), (2, 12, 3)]
    assert 1e-4 > lines[0]["learning_rate"] > lines[1]["learning_rate"] > lines[2]["learning_rate"]
    for tag in (WIN_RATE_TAG, RETURN_TAG):
        assert [point.step for point in events(run).Scalars(tag)] == [0, 1, 2]


def test_latest_is_the_newest_and_the_frozen_layers_stay(run):
    latest, newest = load_checkpoint(run / "latest"), load_checkpoint(run)
    assert latest.step == newest.step == 3
    np.testing.assert_array_equal(latest.arrays[OUTPUT], newest.arrays[OUTPUT])
    assert loaded(latest, FIRST, 0.01) and not loaded(latest, OUTPUT, 0.01)
    like = {name: latest.arrays[name] for name in (ADDED_INPUTS, f"MiniPolicyNN/PPO/{ADDED_INPUTS}/Adam", "iter_steps")}
    assert restore_with_tf1(run / "latest", like)["iter_steps"] == 2


def test_borrowing_a_runs_weights_does_not_borrow_its_game(run):
    config, _ = start(run, restore_from="source")
    assert (config.env_name, config.level) == (STARCRAFT, 7)


def test_evaluate_chooses_the_game(run, mini, source):
    def played(path, *flags):
        result = tfdist("evaluate", path, "--json", "--episodes=3", *flags).json()
        assert result["episodes"] == 3
        return result.get("env_name"), result.get("difficulty"), result["mean_length"]

    assert played(run, "--max_episode_steps=5") == (STAND_IN, 3, 5)
    assert played(source, "--difficulty=1") == (STAND_IN, 1, 100)
    assert played(source, "--max_agent_steps=900") == (STAND_IN, 7, 5)
    assert played(mini) == ("tfdist/ThoughtGame-v0", 1, 99)
    assert played(mini, f"--env_name={STAND_IN}", "--difficulty=1") == (STAND_IN, 1, 100)
    assert played(run, f"--env_name={QUIZ}") == (QUIZ, None, 1)
    assert "has 15 actions" in tfdist("evaluate", run, "--env_name=tfdist/ThoughtGame-v0", status=2).err
    assert "does not reach" in tfdist("evaluate", run, f"--env_name={QUIZ}", "--difficulty=2", status=2).err


def test_without_training_it_only_plays(source, run, tmp_path):
    flags = [f"--restore_model_path={source}", "--restore_from=source", "--training=False", "--max_iters=2"]
    train(tmp_path, *flags)
    assert [line["games"] for line in metrics(tmp_path)] == [4, 8]
    assert loaded(load_checkpoint(tmp_path), ADDED_ACTIONS, 0.02)
    assert not [*tmp_path.glob("mini*"), *tmp_path.glob("latest*")]
    assert "Choose another --run_dir" in train(run, "--training=False", status=2).err


@pytest.mark.slow
def test_it_learns_a_users_game_from_the_added_input_and_keeps_the_best(tmp_path):
    flags = ["--num_for_update=64", "--batch_size=32", "--learning_rate=3e-3", "--max_iters=12", "--thread_num=2"]
    train(
        tmp_path, f"--env_name={QUIZ}", "--weighted_sum_type=Add", "--initial_type=xavier", "--clip_range=0.5", *flags
    )
    rates = [line[WIN_RATE_TAG] for line in metrics(tmp_path)]
    assert rates[0] < 0.5 and max(rates) > 0.9
    assert load_checkpoint(tmp_path / "mini").step == max(i + 1 for i, rate in enumerate(rates) if rate == max(rates))
    assert tfdist("evaluate", tmp_path / "mini", "--json", "--episodes=50").json()["win_rate"] > 0.8


@pytest.mark.slow
def test_the_tower_trains_and_plays(mini, tmp_path):
    flags = ["--add_image", "--max_agent_steps=360", "--epochs=1", "--max_iters=1", f"--restore_model_path={mini}"]
    train(tmp_path, *flags)
    before, after = (load_checkpoint(tmp_path / f"model.ckpt-{step}").arrays for step in (0, 1))
    for name in ("conv/conv2d/kernel", "resblock1_0/batch_norm_0/gamma", "batch_norm/moving_mean"):
        assert (before[f"{RESNET}/{name}"] != after[f"{RESNET}/{name}"]).any()
    assert after["global_step"] == 4
    assert after["MiniPolicyNN/PPO/beta1_power"] == pytest.approx(0.9**5)
    assert tfdist("evaluate", tmp_path, "--json", "--episodes=2").json()["mean_length"] == 2


@pytest.mark.slow
def test_debug_mode_prints_one_game_into_the_originals_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--preset=add_bn", "--preset=stand_in", "--debug_mode", "--num_workers=0", "--device=0", "--norender"]
    result = tfdist("source_game", *flags)
    assert "expansion" in result.out and result.out.count("Result:") == 1
    (run_dir,) = tmp_path.glob("model/*_source")
    (line,) = metrics(run_dir)
    assert (line["games"], line["learning_rate"]) == (1, pytest.approx(1e-4))
    assert f"{CONTROLLER}/DenseLayer3/batch_norm/beta" in load_checkpoint(run_dir / "latest").arrays
    assert (
        f"{POLICY}/value_net/DenseLayer4/weights/gradient"
        in events(tmp_path / "logs" / run_dir.name).Tags()["histograms"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weighted_sum_type=Concat"], "AddWeight, Add"),
        (["--weighted_sum_type=AttentionWeight", "--add_image"], "no place for --add_image"),
        (["--map=Acropolis"], "Simple64"),
        (["--difficulty=11"], "must be one of"),
        (["--screen_resolution=84"], "need 64"),
        (["--scale_inputs", "--ob_space_add=2"], "4 added inputs"),
        (["--env_name=tfdist/StarCraftStandin-v0"], f"Did you mean {STAND_IN}"),
    ],
)
def test_bad_flags(flags, message, tmp_path):
    assert message in train(tmp_path, *flags, status=2).err


def test_the_originals_defaults():
    config = arguments.parse(SourceGameConfig, [], "source_game").settings
    expected = {"num_for_update": 100, "max_iters": 100, "max_agent_steps": 18_000, "difficulty": "7", "step_mul": 8}
    expected |= {"ob_space_add": 4, "act_space_add": 5, "restore_from": "mini", "restore_to": "source", "parallel": 10}
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize("name", ["20190121-212908_mini", "20200820-210156_mini", "20200830-204713_mini"])
def test_every_generation_of_shipped_policy_can_be_transferred(name):
    config, checkpoint = start(legacy(f"thought_game/{name}"))
    arrays = checkpoint.take(network.initial_weights(config))
    shipped = load_checkpoint(legacy(f"thought_game/{name}")).arrays
    np.testing.assert_array_equal(
        arrays[OUTPUT], shipped.get(OUTPUT, shipped.get(OUTPUT.replace("output", "tech_output")))
    )
