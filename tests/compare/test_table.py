"""compare.sh's verdict and table, from made-up runs."""

import math

import pytest

from deepspeed_overlay.compare.comparison import Comparison
from deepspeed_overlay.compare.job import Job, Machine, Model, RankResult, Run, Sample, Weights
from deepspeed_overlay.compare.losses import compare_losses
from deepspeed_overlay.compare.table import format_table

MODEL = Model(None, False, 8, 16, 4)


def make_job(ranks=2, cards=0, stage=3, **config):
    return Job(MODEL, Machine(cards), {"zero_optimization": {"stage": stage}, **config}, ranks)


def make_run(ranks=2, last_loss=4.0, peak=1000e6, seconds=0.2, skipped=0, fixes=(), last_weight=2.0, has_the_fix=True):
    """The last rank is the one that stands out."""

    def result(loss, peak, seconds, weight=2.0, has_the_fix=True):
        weights = Weights(str(weight), {"w": Sample(0, [1.0], [weight])})
        return RankResult([5.0, loss], peak, seconds, skipped, (), [5.0, loss], weights, has_the_fix)

    others = [result(4.0, peak and peak / 2, seconds / 2)] * (ranks - 1)
    return Run([*others, result(last_loss, peak, seconds, last_weight, has_the_fix)], list(fixes))


def compared(job, stock, fixed, budget=None):
    return Comparison(job, {"stock": stock, "fixes": fixed, **({"budget": budget} if budget else {})}, "70GB")


def row(label, *runs):
    lines = format_table(compared(*runs)).splitlines()
    return next((" ".join(line.removeprefix(label).split()) for line in lines if line.startswith(label)), None)


@pytest.mark.parametrize(
    ("ranks", "config", "last_loss", "agree", "text"),
    [
        (2, {}, 4.0, True, "bit for bit"),
        (2, {}, math.nextafter(4, 5), False, "DIFFERENT"),
        (4, {}, 4.0, True, "bit for bit"),
        (4, {}, 4.000002, True, "within rounding (largest difference 2.0e-06"),
        (4, {}, 4.01, False, "DIFFERENT (largest difference 1.0e-02"),
        (4, {"bf16": {"enabled": True}}, 4.01, True, "within rounding"),
        (4, {"bf16": {"enabled": True}}, 4.2, False, "DIFFERENT"),
        (4, {}, math.nan, False, "not finite with the fixes"),
    ],
)
def test_verdict(ranks, config, last_loss, agree, text):
    verdict = compare_losses(make_job(ranks, **config), make_run(ranks), make_run(ranks, last_loss))
    assert verdict.agree is agree
    assert text in verdict.text


@pytest.mark.parametrize(
    ("again", "fixed", "agree", "text"),
    [
        (4.0, 4.0, True, "bit for bit (all"),
        (4.0, 4.00001, False, "though stock repeats its own"),
        (4.1, 4.0, None, "isn't repeatable"),
        (4.1, 4.2, None, "isn't repeatable"),
        (math.nan, 4.0, None, "isn't repeatable"),
        (4.00001, 4.00002, True, "within rounding, and the job isn't repeatable"),
        (4.0004, 4.0006, None, "isn't repeatable"),
        (4.00001, 4.1, False, "DIFFERENT, beyond rounding"),
    ],
)
def test_stock_is_compared_with_itself_first(again, fixed, agree, text):
    verdict = compare_losses(make_job(), make_run(), make_run(last_loss=fixed), make_run(last_loss=again))
    assert verdict.agree is agree and text in verdict.text


def test_figures_are_the_worst_ranks():
    runs = make_job(cards=2), make_run(), make_run(peak=600e6, seconds=0.25)
    assert row("Peak memory", *runs).startswith("1,000 MB 600 MB -40%")
    assert row("Step time", *runs).startswith("200 ms 250 ms +25%")
    assert row("Overlap", *runs) is None


@pytest.mark.parametrize(
    ("label", "cards", "peak"), [("Step time", 1, 1), ("Overlap", 0, 1), ("Peak memory", 0, None)]
)
def test_says_what_it_cannot_measure(label, cards, peak):
    assert row(label, make_job(cards=cards), make_run(peak=peak), make_run(peak=peak)).startswith("not measured: ")


def test_names_the_fix_or_why_there_is_none():
    assert row("Fix", make_job(), make_run(), make_run(fixes=["ZeRO-3 this is on"])) == "ZeRO-3 this is on"
    assert "no ZeRO stage" in row("Fix", make_job(stage=0), make_run(), make_run(has_the_fix=False))
    assert row("Fix", make_job(), make_run(), make_run(has_the_fix=False)).startswith("OFF: ZeRO-3 ran without")


@pytest.mark.parametrize(
    ("fixed", "budget", "code"),
    [
        ({}, {}, 0),
        ({"last_loss": 4.5}, {}, 1),
        ({"last_weight": 2.5}, {}, 1),
        ({}, {"last_loss": 4.5}, 1),
        ({}, {"last_weight": 2.5}, 1),
        ({"has_the_fix": False}, {}, 4),
        ({"has_the_fix": False, "last_weight": 2.5}, {}, 1),
    ],
)
def test_exit_code(fixed, budget, code):
    assert compared(make_job(), make_run(), make_run(**fixed), make_run(**budget)).exit_code == code


def test_a_budget_has_a_column():
    runs = make_job(cards=2), make_run(), make_run(peak=600e6), make_run(peak=1500e6, seconds=0.1, last_loss=3.0)
    assert row("Peak memory", *runs).startswith("1,000 MB 600 MB 1,500 MB -40%, and +50% with budget")
    assert row("Step time", *runs).startswith("200 ms 200 ms 100 ms +0%, and -50% with budget")
    assert row("Last loss", *runs).startswith("4.000000 4.000000 3.500000")
    assert "with the budget: DIFFERENT" in format_table(compared(*runs))


@pytest.mark.parametrize(("on_stock", "fixed", "agree"), [(4, 4, True), (5, 5, None), (0, 1, False), (1, 0, False)])
def test_equal_losses_count_only_after_the_same_updates(on_stock, fixed, agree):
    assert compare_losses(make_job(), make_run(skipped=on_stock), make_run(skipped=fixed)).agree is agree


def test_owns_up_to_skipped_updates():
    job, run = make_job(), make_run(skipped=3)
    assert "overflow skipped 3 of" in format_table(compared(job, run, run))
