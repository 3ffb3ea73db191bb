"""The `zero_overlay` block, as DeepSpeed's own config class reads it on either route."""

from unittest import mock

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from harness.subject import mechanism

DEFAULTS = mechanism("common.config").OverlayConfig()
SWITCHES = [name for name, value in DEFAULTS if isinstance(value, bool)]


def settings(**config):
    return DeepSpeedConfig({"train_batch_size": 1, **config}).zero_overlay


@pytest.mark.parametrize("config", [{}, {"zero_overlay": {}}, {"zero_overlay": None}])
def test_defaults_need_no_block(config):
    assert settings(**config) == DEFAULTS
    assert DEFAULTS.reduce_ring and DEFAULTS.event_release


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_stands_alone(switch):
    assert settings(zero_overlay={switch: False}) == DEFAULTS.model_copy(update={switch: False})


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (0, 0),
        (1024, 1024),
        (5e8, 500_000_000),
        (1e16, 10**16),
        ("5e8", 500_000_000),
        ("512MB", 512_000_000),
        (" 1.5 gb ", 1_500_000_000),
        ("2GiB", 2**31),
        ("64B", 64),
        ("auto", None),
    ],
)
def test_sizes(value, size):
    parsed = settings(zero_overlay={"reduce_budget": value, "prefetch_budget": value})
    assert (parsed.reduce_budget, parsed.prefetch_budget) == (size, size)


@pytest.mark.parametrize("value", [-1, 0.5, True, None, "", "lots", "1,000", "5 MBs", "1e999", float("nan"), [1]])
def test_bad_size_is_named(value):
    with pytest.raises(ValueError, match=r"zero_overlay\.prefetch_budget") as error:
        settings(zero_overlay={"prefetch_budget": value})
    assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_overlay": {"reduce_ring": "false"}}, r"zero_overlay\.reduce_ring must be true or false"),
        ({"zero_overlay": {"reduce_ring": 0}}, r"zero_overlay\.reduce_ring must be true or false"),
        ({"zero_overlay": {"prefetch_buget": 1}}, r'zero_overlay\.prefetch_buget .* mean "prefetch_budget"'),
        ({"zero_overlay": {"xyz": 1}}, r"zero_overlay\.xyz .*reduce_ring"),
        ({"zero_overlay": {"reduce_budget": 2}}, r'reduce_budget is 2 bytes, .*"2GB"$'),
        ({"ds_overlay": {}}, '"ds_overlay" must be named "zero_overlay"'),
        ({"deepspeed_overlay": {}}, '"deepspeed_overlay" must be named "zero_overlay"'),
        ({"zero_overlay": False}, "must be an object"),
    ],
)
def test_bad_block_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        settings(**config)


def test_misplaced_block_is_refused():
    config = {"zero_optimization": {"stage": 3, "zero_overlay": {}}}
    with pytest.raises(ValueError, match="zero_overlay"):
        settings(**config)
    with pytest.raises(ValueError, match="top level"):
        mechanism("common.config").read_overlay_config(config)


@pytest.mark.parametrize("spelling", ["0", "false", " OFF "])
def test_switched_off_ignores_the_block_as_stock_does(monkeypatch, spelling):
    monkeypatch.setenv("DS_OVERLAY", spelling)
    parsed = settings(zero_overlay={"reduce_ring": True, "xyz": 1})
    assert not any(getattr(parsed, switch) for switch in SWITCHES)


@pytest.mark.parametrize("by_variable", [False, True])
class TestMemoryBudget:
    def budget(self, value, by_variable, monkeypatch):
        monkeypatch.setenv("DS_OVERLAY_MEMORY_BUDGET", value if by_variable else "1GB")  # the config goes first
        return settings(zero_overlay={} if by_variable else {"memory_budget": value}).memory_budget

    def test_a_size_or_a_share(self, by_variable, monkeypatch):
        share = mechanism("common.settings").Share
        parsed = [self.budget(value, by_variable, monkeypatch) for value in ("70GB", "90%", " 12.5 % ", "auto")]
        assert parsed == [70 * 10**9, share(0.9), share(0.125), None]

    @pytest.mark.parametrize(("value", "share"), [("70", "70%"), ("85", "85%"), ("140", "85%")])
    def test_a_size_too_small_to_be_meant_gets_suggestions(self, value, share, by_variable, monkeypatch):
        with pytest.raises(ValueError, match=f'too small to be meant.*"{value}GB".*"{share}"'):
            self.budget(value, by_variable, monkeypatch)
        assert self.budget("0", by_variable, monkeypatch) == 0

    @pytest.mark.parametrize("value", ["0.9", "0%", "101%", "-5%", "%", "most"])
    def test_a_bad_value_is_named(self, value, by_variable, monkeypatch):
        name = "DS_OVERLAY_MEMORY_BUDGET" if by_variable else r"zero_overlay\.memory_budget"
        with pytest.raises(ValueError, match=f"{name} must be .*90%.*{value}"):
            self.budget(value, by_variable, monkeypatch)


def test_on_a_cpu_a_share_is_of_this_ranks_part_of_the_host(monkeypatch):
    budget, half = mechanism("common.memory"), mechanism("common.settings").Share(0.5)
    monkeypatch.setattr(
        mechanism("common.memory"),
        "get_accelerator",
        lambda: mock.Mock(device_name=lambda: "cpu", total_memory=lambda _: 800),
    )
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert budget.bytes_allowed(half) == 100
