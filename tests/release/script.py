"""A user's script, written against the release, that touches every member that its manual names."""

import dataclasses
import inspect

import numpy as np

import tfdist

SEEN = {}  # Objects whose classes have no public name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(tfdist.TrainingConfig):
    steps: int = tfdist.flag(3, "The budget.", minimum=1, aliases=("budget",))
    size: int = tfdist.flag(2, "The length of each variable.", maximum=9, sticky=True)
    start: str = tfdist.flag("", "A checkpoint to start from.")


class Descender(tfdist.Worker):
    def __init__(self, config, context):
        super().__init__(config, context)
        self._replicas = context.replicas
        assert 0 <= context.index < context.count and 0 <= context.rng.random() < 1
        SEEN["Replica"] = context.replicas["remote"]

    def descend(self, rate):
        for name in ("remote", "local"):
            replica = self._replicas[name]
            replica.apply(replica.params(), rate)
        counter = self._replicas["counter"]
        counter.assign({"count": counter.params()["count"] + 1})
        return {"size": len(counter.arrays()["count"])}

    def gradient(self):
        return self._replicas["chief"].arrays()

    def close(self):
        SEEN["closed"] = True


class Notes(tfdist.Hook):
    def begin(self):
        SEEN["calls"] = ["begin"]

    def after_create_session(self, session):
        SEEN["calls"].append("after_create_session")
        SEEN["Summaries"] = session.summaries
        SEEN["first_step"] = session.step

    def before_run(self, session):
        SEEN["calls"].append("before_run")

    def after_run(self, session, report):
        SEEN["calls"].append("after_run")
        session.state["sizes"] = session.state.get("sizes", 0) + report.data
        session.summaries.scalar("own/scalar", report.scalars["loss"] + report.extras["extra"], step=None)
        session.summaries.histogram("own/histogram", session.read("local")["b"])
        session.summaries.text("own/text", f"{report.steps} {report.env_steps}")
        session.save("mine")

    def end(self, session):
        session.request_stop()
        assert session.should_stop and session.seconds > 0 and session.workers == 1
        SEEN["end"] = (session.finished, session.step, session.env_steps, session.config.size, session.run_dir)


class Descent(tfdist.System):
    """Walks four variables towards zero, each in another way."""

    name = "descent"
    config_class = Config
    worker_class = Descender
    checkpoint_name = "walk"
    iterations = True
    summary_secs = 1.0
    step_rate_tag = "own/rate"

    @classmethod
    def warm_start(cls, config):
        return tfdist.load_checkpoint(config.start) if config.start else None

    @classmethod
    def configure(cls, config, checkpoint):
        return dataclasses.replace(config, size=len(checkpoint.arrays["a"])) if checkpoint else config

    @classmethod
    def groups(cls, config):
        ones = np.ones(config.size, np.float32)
        return [
            tfdist.Group("remote", {"a": ones}, optimizer=tfdist.RMSProp(), apply_on_ps=True),
            tfdist.Group("local", {"b": ones}, tfdist.Adam(), slot_name="s/{variable}/{slot}", power_name="p/{power}"),
            tfdist.Group("chief", {"c": ones}, tfdist.RMSProp()),
            tfdist.Group("counter", {"count": 0 * ones}),
            tfdist.Group("copy", {"d": ones}),
        ]

    def restore(self, checkpoint, resuming):
        return checkpoint.replace(arrays=dict(checkpoint.arrays), step=checkpoint.step)

    def checkpoint_arrays(self, session, arrays):
        return {**arrays, "global_step": np.array(session.step)}

    @property
    def last_step(self):
        return self.config.steps

    def hooks(self):
        return [tfdist.CheckpointSaverHook(save_secs=None, save_steps=2, max_to_keep=None)]

    def step(self, session):
        def submit():
            return session.submit("descend", trains=["remote", "local", "counter"], rate=0.1)

        result = session.stream(submit)
        assert session.in_flight == 0
        (gradient,) = session.wait([session.submit("gradient", reads=["chief"])])
        session.apply_gradients("chief", gradient, 0.1)
        session.assign("copy", {"d": session.read("remote")["a"]})
        scalars = {"loss": float(session.read("remote")["a"][0])}
        return tfdist.Report(steps=1, env_steps=10, scalars=scalars, extras={"extra": 1}, data=result["size"])


def train(run_dir, **settings):
    hooks = [Notes(), tfdist.LoggingHook(["loss"], 100), tfdist.StopAtStepHook(100), tfdist.StopAfterTimeHook(1000)]
    config = Config(run_dir=str(run_dir), num_workers=0, num_threads=1, **settings)
    tfdist.train(Descent, config, hooks=hooks)


def parameters(function):
    """Each parameter as [name, kind, default], without the default if it has none. A function is not pinned."""

    def default(value):
        return [] if value is inspect.Parameter.empty else ["a function" if callable(value) else repr(value)]

    return [[name, x.kind.name, *default(x.default)] for name, x in inspect.signature(function).parameters.items()]


def signatures(run_dir):
    """Of the public names and the documented methods, once `train` has run in that folder."""
    owners = {name: getattr(tfdist, name) for name in ("Hook", "Session", "System", "Worker")}
    owners |= {"Replica": SEEN["Replica"], "Summaries": SEEN["Summaries"]}
    owners["Checkpoint"] = tfdist.load_checkpoint(run_dir)
    methods = {
        "Checkpoint": "replace",
        "Hook": "begin after_create_session before_run after_run end",
        "Replica": "params arrays apply assign",
        "Session": "submit submit_each wait stream read assign apply_gradients save request_stop",
        "Summaries": "scalar histogram text",
        "System": "groups step hooks configure warm_start restore checkpoint_arrays evaluate serving graph",
        "Worker": "close",
    }
    found = {name: getattr(tfdist, name) for name in tfdist.__all__}
    # Users do not build the first two, the third takes the flags, and the others have no signature of their own.
    skipped = ("Session", "WorkerContext", "TrainingConfig", "TfdistError", "UserError")
    found |= {f"{key}.{name}": getattr(owners[key], name) for key, names in methods.items() for name in names.split()}
    return {name: [] if name in skipped else parameters(value) for name, value in found.items()}
