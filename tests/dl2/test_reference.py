"""The simulator against what the original computed."""

import json

import numba
import numpy as np
import pytest

from tests.dl2.support import recorded_settings, recorded_trace, rng
from tests.legacy import legacy, original_flags
from tfdist.dl2.decisions.exploration import NO_ACTION, begin_slot, choose, new_chooser
from tfdist.dl2.simulator.baselines import BASELINES
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.dl2.simulator.simulation import Simulation
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.dl2.simulator.window import CONTINUED, INVALID, act, new_window, observe, open_window


@pytest.mark.parametrize("number", range(5))
def test_traces_and_baselines(number, speed_file):
    record = json.loads(legacy("dl2/traces.json").read_text())["traces"][number]
    settings, trace = recorded_settings(record, speed_file), recorded_trace(record)
    assert generate_traces(settings, record["numpy_seed"], 1) == [trace]
    for name, scheduler in BASELINES.items():
        outcome, expected = Simulation(settings, trace, rng()).run(scheduler, name), record["results"][name]
        for figure in ("jct", "makespan", "reward"):
            np.testing.assert_allclose(getattr(outcome, figure), expected[figure], rtol=1e-9, err_msg=name)
        ends = np.array([outcome.job_jcts, expected["job_jcts"]]) + [job.arrv_time for job in trace]
        if (record["name"], name) == ("large_google", "Tetris"):
            ends.sort()  # In the original, rounding noise broke ties between equal jobs, which then swap their ends.
        np.testing.assert_allclose(*ends, rtol=1e-9, err_msg=name)
        assert len(outcome.slots) == expected["num_slots"]


def test_interpolated_speeds(speed_file):
    table = SimulatorSettings.complete(
        **original_flags(SimulatorSettings, "dl2_compare"), speed_file=speed_file
    ).speed_table()
    np.testing.assert_allclose([table[0, 16, 16], table[1, 16, 16], table[7, 2, 2]], [39.206769, 12.932487, 216.781988])


@numba.njit
def decide(cluster, window, chooser, probs, generator, opens):
    """One pass of the actor's loop, with recorded probabilities in the network's place."""
    if opens:
        open_window(cluster, window)
        begin_slot(chooser, cluster.rules.max_tasks, generator)
    observe(cluster, window, generator)
    action = choose(cluster, window, chooser, probs, generator)
    return action, INVALID if action == NO_ACTION else act(cluster, window, action)


@pytest.mark.parametrize("name", ["eval", "train", "uniform"])
def test_episodes_replay_draw_for_draw(name, recorded_episodes, speed_file):
    settings, trace = recorded_settings(recorded_episodes, speed_file), recorded_trace(recorded_episodes)
    expected, steps = recorded_episodes["episodes"][name], dict(np.load(legacy(f"dl2/episode_{name}.npz")))
    twister = np.random.MT19937()
    twister.state = np.random.RandomState(expected["numpy_seed"]).get_state(legacy=False)
    simulation = Simulation(settings, trace, np.random.Generator(twister))
    window, chooser = new_window(settings, len(trace)), new_chooser(settings, None if name == "eval" else settings)
    result = INVALID
    for i, probs in enumerate(steps["probs"].astype(np.float32)):
        if opens := result != CONTINUED:
            simulation.open_slot()
        action, result = decide(simulation.cluster, window, chooser, probs, simulation.rng, opens)
        assert simulation.cluster.now["slot"] == steps["slots"][i]
        assert np.array_equal(window.state, steps["states"][i].astype(np.float32))
        assert np.array_equal(window.columns + 1, steps["window_ids"][i])
        assert (action, result != CONTINUED, result != INVALID) == tuple(
            steps[k][i] for k in ("actions", "move_on", "valid")
        )
        assert action == NO_ACTION or np.array_equal(chooser.probs > 0, steps["masks"][i])
        assert (0 if result == CONTINUED else simulation.close_slot()) == pytest.approx(steps["rewards"][i], rel=1e-9)
    assert simulation.done
    for figure in ("jct", "makespan", "reward", "job_jcts"):
        np.testing.assert_allclose(getattr(simulation.outcome(), figure), expected[figure], rtol=1e-9)
