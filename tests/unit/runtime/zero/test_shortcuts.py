"""What saves ZeRO-3 host time."""

import contextlib
import functools
import io
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import stall
from harness.older_releases import is_at_most
from harness.scenarios import with_block
from harness.subject import mechanism
from harness.traffic import coalesced, traffic
from harness.training import assert_same, engine_for, forward_backward, make_config, on_stock, train
from harness.variants import AUTOCAST
from simulator.collectives import COALESCED

WIDE = {"hidden": (4097, 8, 4096, 4096)}  # 512 KiB to a weight, with and without padding, among small ones
PREFETCH = {"stage3_prefetch_bucket_size": 2**20}


class Spectral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.randn(2**16, dtype=torch.complex64), False) for _ in range(2))

    def forward(self, x):
        return x * (self.a * self.b).abs().mean()


class TestShortcuts(DistributedTest):
    @pytest.mark.parametrize("stall_ms", [0, 5], ids=["late_gathers", "late_compute"])
    def test_coalesced_gathers_give_the_same_weights(self, stall_ms):
        config = make_config(3, PREFETCH)
        with coalesced("all_gather", before=lambda: stall(5 - stall_ms)) as sizes:
            run = train(config, {**WIDE, "forward_stall_ms": stall_ms}, expect_fix=True)
        assert sizes
        assert_same(run, train(on_stock(config, overlap_comm=False), WIDE))

    @pytest.mark.parametrize(("launch_mib", "expected"), [(0, []), (1, [2, 2, 2]), (2, [4, 2])])
    def test_weights_larger_than_a_batch_share_a_launch(self, launch_mib, expected):
        gathers = mechanism("zero3.all_gather")
        with (
            engine_for(make_config(3), {"hidden": (4096,) * 3, "bias": False}) as engine,
            coalesced("all_gather") as sizes,
        ):
            weights, stream = list(engine.module.parameters()), get_accelerator().current_stream()
            started = list(gathers.AllGatherer(1024, launch_mib * 2**20).start(weights, stream))
            for weight, tensor, gathered in started:
                gathered.wait(stream)
                with deepspeed.zero.GatheredParameters(weight):
                    assert torch.equal(tensor, weight)
        assert len(started) == len(weights)
        assert sizes == expected

    def test_weights_that_are_cast_keep_to_the_size_of_a_copied_batch(self):
        gathers = mechanism("zero3.all_gather")
        config = make_config(3, torch_autocast=AUTOCAST)
        with (
            engine_for(config, {"hidden": (4096,) * 3, "bias": False}) as engine,
            traffic() as sent,
        ):
            weights = list(engine.module.parameters())
            list(gathers.AllGatherer(1024, 2**21).start(weights, get_accelerator().current_stream()))
        assert sent().gathers == [[weight.ds_numel] for weight in weights]

    def test_a_backend_that_cannot_coalesce(self):
        """As the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around it, in torch 2.8 to 2.11."""
        config, refusal = make_config(3, PREFETCH), RuntimeError("Backend nccl does not support it")
        with (
            mock.patch.multiple(mechanism("common.collectives"), _coalesces={}, is_gloo=lambda _: False),
            mock.patch.object(torch.distributed.ProcessGroup, COALESCED, side_effect=refusal) as launch,
            contextlib.redirect_stdout(io.StringIO()) as log,
        ):
            run = train(config, WIDE, expect_fix=True)
        assert launch.call_count == 1
        assert ("weight by weight" in log.getvalue()) == (deepspeed.comm.get_rank() == 0)
        assert_same(run, train(on_stock(config, overlap_comm=False), WIDE))

    def test_running_out_of_memory_is_not_taken_for_a_backend_that_cannot_coalesce(self):
        collectives, shard = mechanism("common.collectives"), torch.ones(1)
        with (
            mock.patch.multiple(collectives, _coalesces={}, is_gloo=lambda _: False),
            mock.patch.object(
                torch.distributed.ProcessGroup, COALESCED, side_effect=[torch.OutOfMemoryError, None, None]
            ) as launch,
        ):
            with pytest.raises(torch.OutOfMemoryError):
                collectives.FLAT.all_gather([torch.empty(2)] * 2, [shard] * 2, None)
            collectives.FLAT.all_gather([torch.empty(2)] * 2, [shard] * 2, None)
        assert launch.call_count == 3  # the probe that the other ranks have made, and then the gather

    def test_gloo_gets_no_coalesced_gather(self):
        if torch.distributed.get_backend() != "gloo":
            pytest.skip("the backend is not gloo")
        with (
            coalesced("all_gather") as sizes,
            mock.patch.object(torch.distributed.ProcessGroup, COALESCED) as launch,
            contextlib.redirect_stdout(io.StringIO()) as log,
        ):
            train(make_config(3, PREFETCH), WIDE, expect_fix=True)
        assert sizes and not launch.called
        assert "weight by weight" not in log.getvalue()

    def test_complex_weights(self):
        config, model = make_config(3, PREFETCH), with_block(Spectral)
        assert_same(train(config, model, expect_fix=True), train(on_stock(config, overlap_comm=False), model))

    @pytest.mark.parametrize("frozen", [[], [1]], ids=["whole_batches", "mixed_batches"])
    def test_sums_take_a_batch_at_a_time(self, frozen):
        """With a bias frozen in each step's first micro-batch, the second begins some sums and adds to others."""

        def micro_step(engine, batch):
            for index in frozen:
                engine.module.blocks[index].up.bias.requires_grad_(engine.is_gradient_accumulation_boundary())
            return forward_backward(engine, batch)

        if is_at_most("0.19.9"):
            pytest.skip("this release keeps no record of which sums have begun")
        config = make_config(3, {"stage3_prefetch_bucket_size": 0})
        stock = Stage3.partition_grads
        with (
            race_prone(),
            mock.patch.object(Stage3, "partition_grads", autospec=True, side_effect=stock) as one_by_one,
        ):
            run = train(config, {"hidden": (8,) * 4}, micro_step=micro_step, expect_fix=True)
        assert one_by_one.called == bool(frozen)
        assert_same(run, train(on_stock(config, overlap_comm=False), {"hidden": (8,) * 4}, micro_step=micro_step))

    def test_the_comms_logger_sees_every_gather(self):
        logger = deepspeed.comm.comm.comms_logger
        with (
            mock.patch.multiple(logger, enabled=True, prof_all=True, append=mock.DEFAULT) as patched,
            coalesced("all_gather") as sizes,
        ):
            train(make_config(3, PREFETCH), WIDE, expect_fix=True)
        logged = {call.args[0] for call in patched["append"].call_args_list}
        assert {"all_gather_into_tensor", "reduce_scatter_tensor"} <= logged and not sizes

    def test_a_hook_is_not_traced_even_as_the_compilers_first_frame(self):
        traced, layer = [], torch.nn.Linear(2, 2)

        def hook(_module, args):
            traced.append(torch.compiler.is_dynamo_compiling())
            return args[0] + 1

        layer.register_forward_pre_hook(mechanism("common.torch_private").never_compiled(hook))
        torch.compiler.reset()
        with torch.compiler.set_stance("default"):
            layer.compile(backend="eager")
            layer(torch.ones(2))
        torch.compiler.reset()
        assert traced == [False]

    def test_linear_layers_still_compile(self):
        """Where the graph breaks at a linear layer, torch.compile meets the shortcut as a frame of its own."""

        @functools.partial(torch.compiler.disable, recursive=False)
        def linear(x):
            return LinearFunctionForZeroStage3.apply(x, x, None)

        x = torch.randn(4, 4, requires_grad=True)
        with torch.compiler.set_stance("default"):
            product = torch.compile(lambda x: linear(x), backend="aot_eager")(x)
        torch.compiler.reset()
        torch.testing.assert_close(product, x @ x.t())
