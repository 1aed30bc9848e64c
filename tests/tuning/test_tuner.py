"""The tuner's logic, on real plans whose builds and times are made up."""

import math
import random

import pytest

from tilesweep.executors.base import Measurement
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.stages.failure import StageFailure
from tilesweep.stages.plan import Placement
from tilesweep.stages.request import Request
from tilesweep.tracking.result import Status
from tilesweep.tuning import retime, trials
from tilesweep.tuning.candidates import CandidatePlanner
from tilesweep.tuning.options import Options
from tilesweep.tuning.search import Search, Strategy
from tilesweep.tuning.trials import Trials
from tilesweep.tuning.tuner import Tuner

H100 = DEVICES["h100"]
UNROLL = "decisions.unroll_loop.factor"
PREFETCH = "decisions.prefetch_memory.distance"
SLICES = "decisions.enable_split_k.k_slices"
SMALL_SPACE = {UNROLL: (1, 2, 4), PREFETCH: (1, 2, 3)}


def bowl(plan):
    """100 us at its best."""
    choices = plan.choices
    misses = math.log2(choices.unroll / 2), choices.prefetch - 3, math.log2(choices.k_slices / 4)
    return 100 * (1 + 0.2 * sum(map(abs, misses)))


def advice(key, value, name="EnableSplitK"):
    untested = {"verdict": "untested", "basis": "predicted", "expected_gain": 0.2}
    return {"decision": {name: value}, "overrides": [f"{key}={value}"], **untested}


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """`first` gives a trial's time, or None if it is wrong; `again` gives its time when timed again."""
    monkeypatch.setattr(trials, "build_each", lambda plans: None)

    def run(
        first=bowl,
        again=bowl,
        advised=(),
        settings=None,
        kernel="mma",
        deadline=math.inf,
        failure=Status.WRONG,
        **options,
    ):
        def execute(run, folder):
            result, time_us = run.result, first(run.planned[1])
            result.status = Status.OK if time_us else failure
            result.metrics = {"measured.time_us": time_us, "measured.noise": 0.01} if time_us else {}
            result.decisions = list(advised) if time_us else []
            result.save(folder)
            return result

        def measure(request, executor, plans, baseline):
            return [Measurement({"measured.time_us": again(plan), "measured.noise": 0.01}) for plan in plans]

        monkeypatch.setattr(retime, "measure_interleaved", measure)
        named = kernel_named(kernel) if kernel else None
        request = Request(Problem.of(256, 256, 4096), named, Settings(settings), "h100", "emulator")
        planner = CandidatePlanner(request, H100, chosen := Options(**options))
        kept = Trials(planner, tmp_path, execute)
        return Tuner(planner, Placement(H100, "gpu"), chosen, kept, deadline).tune()

    return run


def test_a_grid_runs_each_legal_config_once_and_nothing_else(tune):
    space = {UNROLL: (1, 2, None, 64), PREFETCH: (1, 3)}
    tuned = tune(advised=[advice(SLICES, 4)], space=space, strategy=Strategy.GRID, budget=None)
    ran = [(trial.candidate.chosen[UNROLL], trial.candidate.chosen[PREFETCH]) for trial in tuned.trials]
    assert len(ran) == len(set(ran)) and set(ran) >= {(1, 1), (1, 3), (2, 1), (2, 3)}
    assert {trial.candidate.chosen[SLICES] for trial in tuned.trials} == {1} and not tuned.verdicts
    assert (tuned.best_us, tuned.stopped) == (140, "every config was tried")


def test_the_kernels_own_space_is_searched_within_the_budget(tune):
    poor = {UNROLL: 1, PREFETCH: 0, "schedule.order": "row_major"}
    tuned = tune(settings=poor, budget=30, hold=("schedule.order",))
    assert len(tuned.trials) == 30 and tuned.start_us == pytest.approx(220) and tuned.best_us <= 120
    assert {trial.candidate.chosen["schedule.order"] for trial in tuned.trials} == {"row_major"}


def test_decisions_get_verdicts_and_only_the_confirmed_are_kept(tune):
    advised = [advice(PREFETCH, 1, "Worse"), advice(UNROLL, 4, "Wrong"), advice(SLICES, 4)]
    tuned = tune(
        first=lambda plan: None if plan.choices.unroll == 4 else bowl(plan),
        advised=advised,
        settings={UNROLL: 2, PREFETCH: 3},
        space={"schedule.band_width": (8,)},
    )
    worse, wrong, better = (each.to_json() for each in tuned.verdicts)
    assert (worse["verdict"], worse["basis"], worse["actual_gain"]) == ("refuted", "measured", -0.2857)
    assert (wrong["verdict"], wrong["actual_gain"]) == ("refuted", None) and "wrong" in wrong["reason"]
    assert (better["verdict"], better["expected_gain"], better["actual_gain"]) == ("confirmed", 0.2, 0.2857)
    assert tuned.planner.changes(tuned.winner.candidate) == {SLICES: 4}


def test_a_trial_that_nothing_could_run_refutes_nothing(tune):
    tuned = tune(
        first=lambda plan: None if plan.choices.k_slices == 4 else bowl(plan),
        advised=[advice(SLICES, 4)],
        failure=Status.UNCHECKED,
        budget=2,
    )
    assert [each.verdict for each in tuned.verdicts] == ["inconclusive"]


@pytest.mark.parametrize("limit", [{"hold": (SLICES,), "budget": 2}, {"space": {SLICES: (1, 2)}}])
def test_advice_keeps_to_what_the_user_allows(tune, limit):
    tuned = tune(advised=[advice(SLICES, 4)], **limit)
    assert not tuned.verdicts and all(trial.candidate.chosen[SLICES] < 4 for trial in tuned.trials)


def test_a_lucky_sample_does_not_win(tune):
    tuned = tune(
        first=lambda plan: 120 if plan.choices.prefetch == 1 else bowl(plan), space=SMALL_SPACE, budget=None
    )
    assert (tuned.winner.candidate.chosen[UNROLL], tuned.winner.candidate.chosen[PREFETCH]) == (2, 3)
    assert tuned.best_us == 140


def test_noisy_trials_still_lead_to_the_best(tune):
    noise = random.Random(0)
    space = {**SMALL_SPACE, SLICES: (1, 2, 4, 8, 16), "schedule.band_width": (1, 2, 4, 8, 16)}
    tuned = tune(first=lambda plan: bowl(plan) * (1 + noise.expovariate(8)), space=space, budget=40)
    assert tuned.best_us == 100


def test_a_disturbed_round_is_run_again_and_placed_by_its_lower_quartiles(tune, monkeypatch):
    tuned, rounds = tune(space=SMALL_SPACE), []

    def measure(request, executor, plans, baseline):
        rounds.append(plans)
        upset = [{"time_us": 1000 - bowl(plan), "time_q1_us": bowl(plan), "noise": 0.4} for plan in plans]
        return [Measurement({f"measured.{key}": x for key, x in each.items()}) for each in upset]

    monkeypatch.setattr(retime, "measure_interleaved", measure)
    placed = retime.Retimer(tuned.planner, "gpu").eliminate(tuned.finalists[3::-1])
    assert next(iter(placed)) is tuned.winner and len(rounds) == 2


def test_a_finalist_that_fails_when_timed_again_cannot_win(tune):
    def again(plan):
        if bowl(plan) == 140:
            raise StageFailure(Status.WRONG, "after repeated launches")
        return bowl(plan)

    tuned = tune(again=again, space=SMALL_SPACE)
    assert tuned.best_us == 160 and [each.result.time_us for each in tuned.disqualified] == [140]


def test_a_start_that_fails_is_left_behind_and_a_kernel_that_always_fails_is_given_up(tune, tmp_path):
    tuned = tune(first=lambda plan: None, budget=50, strategy=Strategy.RANDOM)
    assert (tuned.winner, len(tuned.trials)) == (None, 12)
    tuned = tune(space=SMALL_SPACE, strategy=Strategy.GRID)  # the failures are found again in the folder
    assert tuned.winner and tuned.start_us is None


def test_when_time_is_up_only_the_start_runs(tune):
    tuned = tune(deadline=0, advised=[advice(SLICES, 4)])
    assert (len(tuned.trials), tuned.stopped, tuned.winner) == (1, "the time is up", tuned.start)


def test_it_goes_on_from_finished_trials(tune, tmp_path):
    ran = []

    def first(plan):
        if len(ran) == 4 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            raise KeyboardInterrupt
        ran.append(plan.choices)
        return bowl(plan)

    arguments = {"first": first, "advised": [advice(SLICES, 4)], "space": SMALL_SPACE, "budget": 8}
    with pytest.raises(KeyboardInterrupt):
        tune(**arguments)
    tuned = tune(**arguments)
    assert len(ran) == len(set(ran)) == len(tuned.trials) == 8
    assert [each.verdict for each in tuned.verdicts] == ["confirmed"]


def test_auto_tries_close_rivals_and_goes_on_with_the_fastest(tune):
    tuned = tune(lambda plan: 50 if plan.kernel == "mma" else 90, lambda plan: 50, kernel=None, budget=6)
    kernels = [trial.result.kernel for trial in tuned.trials]
    assert kernels[:2] == ["wgmma", "mma"] and set(kernels[3:]) == {"mma"}


@pytest.mark.parametrize("strategy", Strategy)
def test_a_search_can_be_extended(strategy):
    search = Search([{"x": 0}], strategy)
    search.tell({"x": 1}, 5.0)
    search.extend({"x": x} for x in range(4))
    assert sorted(each["x"] for each in search.ask(9)) == [0, 2, 3]
