"""`optdsl.tune`, its studies and their storage."""

import sys
import traceback
import warnings
from types import ModuleType

import numpy as np
import pytest

import optdsl
from optdsl import Error, OptdslWarning, std
from optdsl.backends.native import toolchain
from optdsl.diagnostics.errors import UnavailableError
from optdsl.experiments.search.fingerprint import Fingerprint, match_checksums

optuna = pytest.importorskip("optuna")

from optdsl.experiments.search import storage, study, tuning  # noqa: E402

RULE_SOURCE = """
def scaled(x):
    return 1 * x
optimizer mine(lr = 0.1):
    param -= lr * scaled(grad)
"""


class Parabola:
    """After n steps of SGD, the loss is start^2 (1 - lr curvature)^2n curvature / 2."""

    def __init__(self, curvature=2.0):
        self.curvature = curvature

    def build_model(self, seed):
        return {"w": np.array([1.0 + seed])}

    def compute_loss_and_gradients(self, model, batch):
        return self.curvature * model["w"][0] ** 2 / 2, {"w": self.curvature * model["w"]}


def tune_parabola(optimizers, problem=Parabola, backend="numpy", **keywords):
    optimizers = optimizers(backend=backend) if isinstance(optimizers, optdsl.Rule) else optimizers
    defaults = {"steps": 2, "seeds": 1, "trials": 3, "storage": None, "params": {"lr": (0.01, 1)}}
    return optdsl.tune(optimizers, problem, **defaults | keywords)


@pytest.fixture
def trial_log(monkeypatch):
    """A list of the values of each trial that runs."""
    calls, run_trial = [], tuning.run_trial

    def record_trial(problem, entry, values, seeds):
        calls.append(values)
        return run_trial(problem, entry, values, seeds)

    monkeypatch.setattr(tuning, "run_trial", record_trial)
    return calls


@pytest.fixture
def shared_storage(monkeypatch):
    """A storage in memory that outlives each call, as a database does."""
    shared = optuna.storages.InMemoryStorage()
    monkeypatch.setattr(storage, "InMemoryStorage", lambda: shared)
    return shared


def test_search_finds_best_rate_by_median_over_seeds():
    best = tune_parabola(std.sgd, trials=25, seeds=3).best
    assert best.values["lr"] == pytest.approx(0.5, rel=0.06)
    expected = [2**2 * (1 - 2 * trial.values["lr"]) ** 4 for trial in best.trials]
    assert [trial.loss for trial in best.trials] == pytest.approx(expected)


def test_call_reproduces_loss_in_python():
    inner = std.adam(std.cosine(0.1, 5), beta2=0.5, param_groups={"w": {"eps": 0.1}})
    optimizer = std.lookahead(inner, backend="numpy")
    params = {"lr": (0.2, 1), "inner.beta1": None, "lr.floor": (0, 0.1), "k": (1, 3)}
    best = tune_parabola(optimizer, params=params, steps=5).best
    assert best.values.keys() == params.keys()
    for copy in (eval(best.call, {}, std), best.create_optimizer()):
        assert optdsl.race(copy, Parabola, steps=5).best.loss == best.loss
    assert (optimizer.step, optimizer.k, inner.beta1, inner.lr(0)) == (0, 5, 0.9, 0.1)


def test_rules_take_turns_with_equal_budgets(trial_log):
    fixed = optdsl.loads("optimizer fixed():\n    param *= 0.5").fixed(backend="numpy")
    optimizers = [std.sgd(0.5, backend="numpy"), fixed, std.adam(0.25, backend="numpy")]
    report = tune_parabola(optimizers)
    assert sorted(len(result.trials) for result in report) == [1, 3, 3]
    assert trial_log[:3] == [{"lr": 0.5}, {}, {"lr": 0.25}]


def test_diverged_trial_is_pruned_early(shared_storage):
    best = tune_parabola(std.sgd, params={"lr": (10, 20)}, steps=1000, seeds=3).best
    # Each step multiplies the loss by at least 19^2, so the fourth exceeds 10^6.
    assert all(len(x.runs) == 1 and len(x.runs[0].losses) <= 5 for x in best.trials)
    assert [x.state.name for x in shared_storage.get_all_trials(0)] == ["PRUNED"] * 3


def test_repeated_integer_values_run_once(trial_log):
    optimizer = std.lookahead(std.sgd(backend="numpy"))
    assert len(tune_parabola(optimizer, params={"k": (1, 2)}, trials=10).best.trials) == 10
    assert sorted(values["k"] for values in trial_log) == [1, 2]


def test_new_values_compile_nothing(monkeypatch):
    from optdsl.compiler.specialize import plan_model

    optimizer = std.sgd(std.cosine(0.1, 5), momentum=0.5, backend="native")
    tune_parabola(optimizer, trials=1)
    plan_count = plan_model.cache_info().misses
    monkeypatch.setattr(toolchain, "subprocess", None)
    best = tune_parabola(optimizer, params={"lr": None, "momentum": (0.1, 0.9)}, trials=5).best
    assert len({trial.loss for trial in best.trials if trial.finished}) >= 4
    assert plan_model.cache_info().misses == plan_count


def test_resumed_study_equals_uninterrupted_study(shared_storage, trial_log):
    tune_parabola(std.sgd, trials=9)
    resumed = tune_parabola(std.sgd, trials=11).to_dict()
    assert len(trial_log) == 11
    assert len(tune_parabola(std.sgd, trials=4).best.trials) == 4
    shared_storage.delete_study(0)
    assert tune_parabola(std.sgd, trials=11).to_dict() == resumed


class OtherParabola(Parabola):
    def evaluate_model(self, model):
        return abs(model["w"][0])


@pytest.mark.parametrize(
    ("source", "keywords", "change"),
    [
        (RULE_SOURCE.replace("1 * x", "2 * x"), {}, "rule's source"),
        (RULE_SOURCE, {"problem": Parabola(2.01)}, "problem"),
        (RULE_SOURCE, {"problem": OtherParabola}, "problem"),
        (RULE_SOURCE, {"steps": 3}, "steps"),
        (RULE_SOURCE, {"seeds": 2}, "seeds"),
        (RULE_SOURCE, {"params": {"lr": (0.01, 1, "linear")}}, "ranges"),
    ],
    ids=["rule", "attribute", "code", "steps", "seeds", "ranges"],
)
def test_changed_study_is_not_resumed(shared_storage, trial_log, source, keywords, change):
    tune_parabola(optdsl.loads(RULE_SOURCE).mine, trials=1)
    with pytest.warns(OptdslWarning, match=f"differs in the {change};"):
        tune_parabola(optdsl.loads(source).mine, trials=1, **keywords)
    with warnings.catch_warnings(action="error"):
        tune_parabola(optdsl.loads("# A comment\n" + RULE_SOURCE).mine, trials=1)
    assert len(trial_log) == 2


@pytest.mark.parametrize(
    "variants",
    [
        [std.sgd(momentum=0.5), std.sgd(momentum=0.500001), std.sgd(momentum=0.5, seed=1)],
        [std.sgd(momentum=lambda step: 0.5), std.sgd(momentum=lambda step: 0.6)],
        [std.sgd(momentum=std.linear(0.5, 0.9, steps)) for steps in (5, 6)],
    ],
)
def test_changed_arguments_are_not_resumed(shared_storage, trial_log, variants):
    tune_parabola({"sgd": variants[0]}, "quadratic", trials=1)
    for optimizer in variants[1:]:
        with pytest.warns(OptdslWarning, match="differs in the arguments"):
            tune_parabola({"sgd": optimizer}, "quadratic", trials=1)
    assert len(trial_log) == len(variants)


def test_fingerprint_ignores_rounding_but_not_one_changed_element():
    data = np.random.default_rng(0).normal(size=10_000)
    changed = np.concatenate([[data[0] + 1], data[1:]])
    original = Fingerprint(data).checksums
    assert match_checksums(original, Fingerprint(data.astype(np.float32)).checksums)
    assert not match_checksums(original, Fingerprint(changed).checksums)


def test_fingerprint_follows_helpers_and_variables():
    def compute_digest(source):
        exec(source + "\ndef main(): return helper()", namespace := {"__name__": "user"})
        return Fingerprint(namespace["main"]).digest

    source = "size = 1; other = 1\ndef helper(): return size + 1"
    assert compute_digest(source) == compute_digest("\n" + source.replace("other = 1", "other = 2"))
    assert compute_digest(source) != compute_digest(source.replace("size = 1", "size = 2"))
    assert compute_digest(source) != compute_digest(source.replace("+", "-"))


@pytest.mark.parametrize("base", ["dict", "tuple"])
def test_fingerprint_follows_methods_of_container_subclass(base):
    def compute_digest(value):
        source = f"class Task({base}):\n    def compute_loss(self): return {value}"
        exec(source, namespace := {"__name__": "user"})
        return Fingerprint(namespace["Task"]()).digest

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


def test_fingerprint_follows_submodules():
    def compute_digest(size):
        package = ModuleType("user")
        package.data = ModuleType("user.data")
        package.data.size = size
        return Fingerprint(
            eval("lambda: user.data.size", {"__name__": "main", "user": package})
        ).digest

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


def test_interrupted_trial_runs_again(shared_storage, trial_log, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(study.Study, "finish_trial", lambda *_: raise_interrupt())
        tune_parabola(std.sgd)
    assert len(tune_parabola(std.sgd).best.trials) == 3
    assert trial_log[0] == trial_log[1] and len(trial_log) == 4


def test_unavailable_backend_is_not_stored_as_result(shared_storage, monkeypatch):
    def reject_backend(*_):
        raise UnavailableError("no compiler")

    with monkeypatch.context() as patch, pytest.raises(Error, match="no compiler"):
        patch.setattr(optdsl.Optimizer, "_prepare_update", reject_backend)
        tune_parabola(std.sgd)
    assert [trial.status for trial in tune_parabola(std.sgd).best.trials] == ["finished"] * 3


def raise_interrupt():
    raise KeyboardInterrupt


def test_remote_trial_is_taken_over_only_after_heartbeats_stop(shared_storage, monkeypatch):
    tune_parabola(std.sgd, trials=1)
    claim = {"index": 1, "values": {"lr": 0.5}, "host": "another", "pid": 1}
    record = optuna.trial.create_trial(
        state=optuna.trial.TrialState.RUNNING, user_attrs={"claim": claim}
    )
    trial_id, sleep_times = shared_storage.create_new_trial(0, record), []

    class Clock:
        """Each wait takes 25 seconds, and the other worker lives for the first four."""

        @staticmethod
        def monotonic():
            return 25 * len(sleep_times)

        @staticmethod
        def sleep(seconds):
            sleep_times.append(seconds)
            if len(sleep_times) <= 4:
                shared_storage.set_trial_user_attr(trial_id, "heartbeat", len(sleep_times))

    monkeypatch.setattr(study, "time", Clock)
    monkeypatch.setattr(tuning, "time", Clock)
    assert len(tune_parabola(std.sgd).best.trials) == 3
    assert len(sleep_times) == 4 + 3
    states = [record.state.name for record in shared_storage.get_all_trials(0)]
    assert states == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_long_trial_sends_heartbeats(shared_storage, monkeypatch):
    run_trial = tuning.run_trial

    def run_after_heartbeat(*arguments):
        for _ in range(5000):
            if "heartbeat" not in shared_storage.get_all_trials(0)[0].user_attrs:
                tuning.time.sleep(0.002)
        return run_trial(*arguments)

    monkeypatch.setattr(study, "HEARTBEAT_SECONDS", 0.001)
    monkeypatch.setattr(tuning, "run_trial", run_after_heartbeat)
    tune_parabola(std.sgd, trials=1)
    assert "heartbeat" in shared_storage.get_all_trials(0)[0].user_attrs


@pytest.mark.parametrize(
    "url",
    [
        "nosuchdb://user:hunter2@/studies",
        "nosuchdb://user:x@hunter2@/studies",
        "nosuchdb://user:{hunter2}?x@/studies",
        "nosuchdb://user:hunt%65r2@/studies",
        "nosuchdb:///studies?password=hunter2",
        "nosuchdb:/user:hunter2@/studies",
    ],
)
def test_password_is_not_in_errors(url, monkeypatch):
    def reject_connection(template, _):
        raise ValueError(f"cannot parse {template}: no host hunter2")

    for constructor in (storage.RDBStorage, reject_connection):
        monkeypatch.setattr(storage, "RDBStorage", constructor)
        with pytest.raises(Error, match="storage") as raised:
            tune_parabola(std.sgd, storage=url)
        assert "hunt" not in "".join(traceback.format_exception(raised.value))


def test_password_is_not_in_report(monkeypatch):
    database = optuna.storages.RDBStorage("sqlite://")
    monkeypatch.setattr(storage, "RDBStorage", lambda *_: database)
    report = tune_parabola(std.sgd, trials=1, storage="nosuchdb://user:hunter2@name/studies?key=x")
    assert report.to_dict()["storage"] == "nosuchdb://name/studies"
    assert "stored in nosuchdb://name/studies\n" in repr(report)


def test_missing_optuna_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(Error, match=r'pip install "optdsl\[tune\]"'):
        tune_parabola(std.sgd)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"params": []}, "`params` must list names"),
        ({"params": {"lr": (1, 0.1)}}, "got low=1 and high=0.1"),
        ({"params": {"lr": (0, 1, "log")}}, "got low=0 and high=1"),
        ({"params": {"lr": (0.1, 1, "lin")}}, "the scale cannot be 'lin'"),
        ({"params": {"lr": (-2, -1)}}, "lr >= 0"),
        ({"params": "momentun"}, "did you mean `momentum`"),
        ({"params": ["lr", "learning_rate"]}, "are one argument"),
        ({"trials": 0}, "`trials` must be an integer of at least 1"),
        ({"storage": "study.db"}, "such as sqlite:///study.db"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(trial_log, keywords, message):
    with pytest.raises(Error, match=message):
        tune_parabola(std.sgd, **keywords)
    assert not trial_log
