"""Variables that TF1 partitioned are read with every row where the script that trained them found it."""

import numpy as np
import pytest
import tensorflow as tf

from tests.toy import Toy
from tests.training.test_loop import train
from tfdist import Group, Report, UserError, load_checkpoint

v1 = tf.compat.v1
ROWS = 31


def save(folder, uses, parts=3, axis=0, meta=False, version=2):
    """Trains a variable of each name, used "whole" or looked up. Gives what that use sees of it and of its slot."""
    with tf.Graph().as_default(), v1.Session() as session:
        optimizer, seen = v1.train.AdagradOptimizer(0.1), {}
        for name, use in uses.items():
            partitioner = v1.fixed_size_partitioner(parts, axis)
            initial = v1.random_uniform_initializer()
            variable = v1.get_variable(
                name, [ROWS, 4], tf.float32, initial, partitioner=partitioner, use_resource=version == 2
            )

            def used(pieces, use=use):
                ids = np.arange(ROWS)
                return tf.concat(pieces, axis) if use == "whole" else v1.nn.embedding_lookup(pieces, ids, use)

            seen[name] = used(list(variable))
            update = optimizer.minimize(tf.reduce_sum(seen[name] ** 2))
            seen[f"{name}/Adagrad"] = used([optimizer.get_slot(part, "accumulator") for part in variable])
            session.run(v1.global_variables_initializer())
        session.run(update)
        saver = v1.train.Saver(write_version=version)
        return saver.save(session, str(folder / "model.ckpt-0"), write_meta_graph=meta), session.run(seen)


@pytest.mark.parametrize(("parts", "version"), [(2, 2), (12, 2), (3, 1)])
def test_without_a_graph_tables_are_in_mod_order_and_layers_whole(tmp_path, capsys, parts, version):
    uses = {"dense/kernel": "whole", "hid_w": "whole", "input_layer/word_embedding/embedding_weights": "div"}
    uses |= {"embedding/W": "mod", "nce_weights": "mod", "users": "mod"}
    prefix, seen = save(tmp_path, uses, parts, version=version)
    np.testing.assert_equal(dict(load_checkpoint(prefix).arrays), seen)
    said = capsys.readouterr().err
    assert "--partition_strategy=users=div" in said and "--partition_strategy=hid_w=mod" in said
    assert "Adagrad" not in said


@pytest.mark.parametrize("version", [1, 2])
def test_the_graph_wins_over_the_names(tmp_path, capsys, version):
    prefix, seen = save(tmp_path, {"table": "div", "embedding": "whole", "w": "mod"}, meta=True, version=version)
    np.testing.assert_equal(dict(load_checkpoint(prefix).arrays), seen)
    assert capsys.readouterr().err.count("as in its graph") == 3


def test_the_user_can_say_otherwise(tmp_path):
    prefix, seen = save(tmp_path, {"table": "div", "w": "mod"})
    for strategy in ("div,w=mod", {"table": "div", "w": "mod"}):
        np.testing.assert_equal(dict(load_checkpoint(prefix, partition_strategy=strategy).arrays), seen)
    with pytest.raises(UserError, match=r"tabel is not partitioned .* table, w"):
        load_checkpoint(prefix, partition_strategy="tabel=div")
    with pytest.raises(UserError, match="write mod or div"):
        load_checkpoint(prefix, partition_strategy="round")


def test_columns_that_were_partitioned_are_only_joined(tmp_path):
    prefix, seen = save(tmp_path, {"table": "whole"}, parts=2, axis=1)
    np.testing.assert_equal(dict(load_checkpoint(prefix).arrays), seen)


def test_a_run_starts_from_the_order_that_its_flag_names(tmp_path):
    prefix, seen = save(tmp_path, {"table": "div"})
    groups = classmethod(lambda *_: [Group("count", {"table": np.zeros((ROWS, 4), np.float32)})])
    system = type("Table", (Toy,), {"groups": groups, "step": lambda *_: Report()})
    for run_dir, flags in {tmp_path / "warm": {"init_from": prefix}, tmp_path: {}}.items():
        train(run_dir, system=system, steps=1, partition_strategy=("div",), **flags)
        np.testing.assert_equal(load_checkpoint(run_dir).arrays["table"], seen["table"])
