"""What agents collect: the teacher's labels, exploration, credit and replay."""

import sys

import numpy as np
import pytest

from tests.dl2.support import job, rng, tiny
from tfdist.dl2.agents import Explorer, Memory, PrioritisedMemory, prospects
from tfdist.dl2.config import POLICY
from tfdist.dl2.decisions.actor import Teacher, TraceActor
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.network import network_of
from tfdist.errors import UserError

LONG_JOBS = [job(1, epochs=1e6), job(2, "wlm", epochs=1e6)]
SKIP = 12


def constant_policy(settings, favourite=None):
    """Uniform, or all but certain of one action."""
    architecture = network_of(settings, POLICY)
    weights = {name: np.zeros(shape, "f") for name, shape in architecture.shapes.items()}
    if favourite is not None:
        weights[f"{POLICY}/policy_output/b"][favourite] = 25
    return fold(architecture, weights)


def samples(*rewards):
    return {"states": np.array(rewards), "rewards": np.array(rewards, "f")}


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ({}, [0, 1, 3, 4, 0, 1, 0, 1]),  # The first job leaves the window when it is full.
        ({"heuristic": "FIFO", "sched_window_size": 1}, [0, 1] * 4),
        ({"sched_window_size": 1}, [0, 1, -1, -1, 0, 1, 0, 1]),
        ({"sched_window_size": 1, "corrected": True}, [2, 2, 2]),
        ({"heuristic": "Tetris"}, [5, 5, 2, 2]),
    ],
)
def test_teachers_labels(values, labels):
    _, actions = Teacher(tiny(max_num_workers=2, **{"corrected": False} | values), LONG_JOBS, rng()).teach_slot()
    assert actions.tolist() == labels


@pytest.mark.parametrize(("corrected", "share"), [(False, 8 / 64), (True, 0)])
def test_a_teachers_dominant_shares_are_stale_unless_corrected(corrected, share):
    teacher = Teacher(tiny(max_num_workers=2, corrected=corrected), LONG_JOBS, rng())
    teacher.teach_slot()
    states, _ = teacher.teach_slot()
    assert states[0, :, 0].tolist() == pytest.approx([7, 1, 1, share, 0, 0], abs=0.01)


def test_complete_labels_teach_skip_and_a_subset_shows_the_same_states():
    settings = tiny(heuristic="Optimus", complete_labels=True, cluster_num_nodes=40, max_num_workers=8)
    states, actions = Teacher(settings, [job(1, "seq2seq", epochs=1e6)], rng()).teach_slot()
    assert actions[-1] == SKIP
    assert SKIP not in actions[:-1]
    few_states, few_actions = Teacher(settings, [job(1, "seq2seq", epochs=1e6)], rng()).teach_slot(at_most=3)
    rows = [next(i for i, full in enumerate(states) if np.array_equal(full, state)) for state in few_states]
    assert len(rows) == 3
    assert np.array_equal(actions[rows], few_actions)


@pytest.mark.parametrize(
    ("values", "least", "most"),
    [
        ({}, 0, 0),
        ({"corrected": False}, 0.5, 0.9),
        ({"inject_samples": True}, 0.03, 0.12),
        ({"inject_samples": False, "epsilon_greedy": True}, 0.3, 0.55),
    ],
)
def test_how_often_exploration_overrules_a_policy_that_skips(values, least, most):
    settings = tiny(**values)
    actor, policy, first_actions = (
        TraceActor(settings, LONG_JOBS, rng(), settings, True),
        constant_policy(settings, SKIP),
        [],
    )
    actor.chooser.rules["epsilon"] = 0.5
    for _ in range(300):
        actor.simulation.open_slot()
        first_actions.append(actor.schedule(policy).actions[0])
    assert least <= np.mean(np.array(first_actions) != SKIP) <= most


def test_unmasked_decisions_cannot_pass_the_cap():
    settings = tiny(mask_prob=0.0, max_num_workers=3, inject_samples=False)
    actor = TraceActor(settings, LONG_JOBS, rng(), settings)
    actor.simulation.open_slot()
    actor.schedule(constant_policy(settings, favourite=0))
    assert (actor.decisions, actor.simulation.allocation()) == (3, [(1, 7, 3, 1), (2, 8, 1, 1)])


def test_a_slot_leaves_no_reference_behind():
    settings = tiny()
    actor, policy = TraceActor(settings, LONG_JOBS, rng()), constant_policy(settings)
    counts = []
    for _ in range(3):
        actor.simulation.open_slot()
        actor.schedule(policy)
        actor.simulation.close_slot()
        counts.append((sys.getrefcount(actor.simulation.rng), sys.getrefcount(policy.weights)))
    assert counts[1] == counts[2]


def test_a_bidder_learns_from_probed_allocations_and_their_neighbours():
    settings = tiny(bidding=True, probe_rate=1.0, max_num_workers=3, inputs_gate=("TYPE", "WORKERS", "PS"))
    actor, seen = TraceActor(settings, LONG_JOBS[:1], rng(), settings), set()
    for _ in range(60):
        actor.simulation.open_slot()
        actor.schedule(constant_policy(settings))
        actor.simulation.close_slot()
        [columns], [allowed], [reward] = prospects(actor.simulation.cluster, actor.window).values()
        _, workers, ps = columns[0].astype(int)
        seen.add((workers, ps))
        assert reward == pytest.approx(np.log1p(settings.speed_table()[6, ps, workers] * 1200 / 349))
        assert allowed[:, -1].tolist() == [workers < 3, ps < 3, max(workers, ps) < 3]
        assert (columns[1:] - columns[0])[allowed[:, -1]].tolist() == np.array([[0, 1, 0], [0, 0, 1], [0, 1, 1]])[
            allowed[:, -1]
        ].tolist()
    assert len(seen) == 9


def first_slot(**values):
    """The samples of one slot in which a uniform policy ends by skipping, and the simulation after it."""
    settings = tiny(cluster_num_nodes=99, replay_memory_size=1, mini_batch_size=1, inject_samples=False, **values)
    agent, stored = Explorer(settings, 0, 0, rng(4)), []
    agent.policy, store = constant_policy(settings), agent.memory.store
    agent.memory.store = lambda batch: (stored.append(batch), store(batch))
    agent.next_batch(0)
    assert len(stored[0]["actions"]) > 2
    assert stored[0]["actions"][-1] == SKIP
    return stored[0], agent._episode.simulation.cluster


def test_credit():
    batch, cluster = first_slot()
    reward, count = cluster.now["reward"], len(batch["rewards"])
    assert batch["rewards"] == pytest.approx([reward] * count)
    batch, _ = first_slot(lt_reward_in_ts=True, discount_factor=0.5)
    assert batch["rewards"] == pytest.approx(reward * 0.5 ** np.arange(count)[::-1])
    batch, _ = first_slot(ts_reward_plus_job_reward=True)
    progress = (cluster.jobs["gain"] / cluster.jobs["epochs"])[batch["actions"][:-1] // 3]
    assert batch["rewards"] == pytest.approx([*progress, reward / cluster.now["present"]])
    batch, _ = first_slot(num_uncompleted_job_reward=True)
    assert (batch["rewards"] == cluster.now["finished"] - cluster.now["admitted"]).all()


def test_an_agent_with_nothing_to_decide_says_so():
    settings = tiny(max_num_workers=1, tot_num_jobs=1, max_num_epochs=20)
    agent = Explorer(settings, 0, 0, rng())
    agent.policy = constant_policy(settings)
    with pytest.raises(UserError, match="nothing to learn from"):
        agent.next_batch(0)


def test_a_uniform_memory_keeps_the_latest():
    memory = Memory(4, rng())
    memory.store(samples(1, 2, 3))
    assert not memory.full
    memory.store(samples(4, 5, 6, 7, 8, 9))
    assert sorted(memory.sample(4)[1]["states"]) == [6, 7, 8, 9]


def test_priorities_by_hand():
    memory = PrioritisedMemory(3, rng(), by_reward=True, mean_baseline=True, evicts_lowest=False)
    memory.store(samples(0, 6))
    memory.store(samples(0, 12))
    assert memory.priorities.tolist() == [12 - 6, 6 - 3, 1]
    rows, batch = memory.sample(10)
    assert np.bincount(rows).tolist() == [6, 3, 1]
    assert batch["weights"][[0, 6, 9]] == pytest.approx(np.array([6, 3, 1]) ** -0.1001)
    memory.reprioritise(np.array([0, 1]), np.array([-9, 0.49]))
    assert memory.priorities == pytest.approx([4**0.9, 0.5**0.9, 1])


def test_eviction_by_priority():
    memory = PrioritisedMemory(3, rng(), by_reward=True, mean_baseline=False, evicts_lowest=True)
    memory.store(samples(1, 2, 3))
    assert memory.priorities == pytest.approx([7 / 1.2] * 3)
    memory.reprioritise(np.array([1]), np.array([0.0]))
    memory.store(samples(4))
    assert memory.sample(3)[1]["states"].tolist() == [1, 4, 3]


def test_schedules():
    settings = tiny(
        fix_learning_rate=False,
        adjust_lr_steps=(10, 20),
        step_train_critic_net=5,
        fix_entropy_weight=False,
        num_agents=4,
    )
    rates = [settings.learning_rates("RL", step) for step in (4, 5, 10, 20)]
    assert rates == [(0, 1e-4), (1e-4, 1e-4), (5e-5, 5e-5), (2.5e-5, 2.5e-5)]
    weights = [settings.entropy_weight_at(step) for step in (0, 500, 10**9)]
    assert weights == pytest.approx([10, 20 / (1 + np.e), 0.1])
    assert settings.epsilon_at(500, agent=2) == pytest.approx(1.5 * 2 / (1 + np.e))
    changing = tiny(changing_job_types=True)
    assert [changing.num_models_at(step) for step in (999, 1000, 2000, 9000)] == [4, 6, 8, 8]
