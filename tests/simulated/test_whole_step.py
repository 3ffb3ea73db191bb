"""What a ZeRO-1/2 step sends, and the weights that arrive under the next forward."""

import contextlib
import copy
import io
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import small_chunks
from harness.models import WIDTH
from harness.subject import mechanism
from harness.training import (
    LAYER,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_stock,
    train,
)
from harness.twists import twisted
from simulator import simulate

MODEL = {"hidden": (WIDTH,) * 4, "bias": False}
NUMEL = 8 * LAYER
STREAMED = make_config(2, overlay={"overlap_gather": True}, gradient_accumulation_steps=1)


def gradient_elements_sent(config):
    """In one step, by `reduce` and by `all_reduce`."""
    backend = dist.comm.cdb
    with (
        engine_for(config, MODEL) as engine,
        mock.patch.object(backend, "reduce", wraps=backend.reduce) as reduce,
        mock.patch.object(backend, "all_reduce", wraps=backend.all_reduce) as all_reduce,
    ):
        for batch in batches(2):
            forward_backward(engine, batch)
            engine.step()
    sizes = [[call.kwargs["tensor"] for call in reduce.mock_calls], [call.args[0] for call in all_reduce.mock_calls]]
    return tuple(
        sum(tensor.numel() for tensor in tensors if tensor.numel() > 4 and tensor.is_floating_point())
        for tensors in sizes
    )


class TestOwners(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("streams", [True, False])
    @pytest.mark.parametrize("overlap", [True, False, None])
    @pytest.mark.parametrize(("stage", "times"), [(1, 1), (2, 2)])
    def test_each_gradient_goes_to_its_owner_alone(self, stage, times, overlap, streams):
        config = make_config(stage, {"overlap_comm": overlap, "reduce_bucket_size": 3 * LAYER})
        with simulate() if streams else contextlib.nullcontext():
            assert gradient_elements_sent(config) == (times * NUMEL, 0)
        assert gradient_elements_sent(on_stock(config)) == (0, times * NUMEL)

    def test_a_bucket_whose_owners_arent_worth_a_call_each_is_all_reduced(self):
        config = make_config(2, {"reduce_bucket_size": 6 * LAYER})  # four weights of one owner, and two of the other
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 2 * 4 * LAYER):
            assert gradient_elements_sent(config) == (2 * 8 * LAYER, 0)
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 2 * 4 * LAYER + 1):
            assert gradient_elements_sent(config) == (2 * 6 * LAYER, 2 * 2 * LAYER)  # even one owner may not be
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 3 * 4 * LAYER + 1):
            assert gradient_elements_sent(config) == (0, 2 * 8 * LAYER)
            assert_same(train(config, MODEL), train(on_stock(config), MODEL))

    @pytest.mark.parametrize(
        ("stage", "overlap", "overlaps"), [(2, None, True), (2, "auto", True), (2, False, False), (1, None, True)]
    )
    def test_overlap_is_on_unless_refused_or_unsafe(self, stage, overlap, overlaps):
        config = make_config(stage, {"overlap_comm": overlap})
        with simulate(), contextlib.redirect_stdout(io.StringIO()) as log, engine_for(config):
            pass
        assert ("in flight" in log.getvalue()) == (overlaps and dist.get_rank() == 0)
        assert ("true would run" in log.getvalue()) == (not overlaps and dist.get_rank() == 0)

    def test_with_overlap_unset_hooks_see_what_they_would_on_stock(self):
        config, twists = make_config(2, {"overlap_comm": None}), twisted({"module_hook_clips": range(4)})
        with simulate():
            run = train(config, {"bias": False}, micro_step=twists)
        assert_same(run, train(on_stock(config), {"bias": False}, micro_step=twists))


def first_weight(engine):
    return engine.module.blocks[0].up.weight


def on_another_stream(engine, device, _):
    side = device.Stream()
    side.wait_stream(device.current_stream())
    first_weight(engine).sum()
    with device.stream(side):
        total = first_weight(engine).sum()
    side.synchronize()
    return total


def through_views_on_another_stream(engine, device, _):
    side = device.Stream()
    side.wait_stream(device.current_stream())
    views = engine.module.state_dict()
    with device.stream(side):
        copies = [view.clone() for view in views.values()]
    side.synchronize()
    return copies


def past_torch_in_its_module(engine, device, _):
    def forward(x):
        with torch._C.DisableTorchFunctionSubclass():
            return x @ layer.weight.t()

    layer = engine.module.blocks[0].up
    with mock.patch.object(layer, "forward", forward):
        return layer(batches(1)[0])


def saved(engine, device, folder):
    engine.save_checkpoint(folder)
    dist.barrier()
    return torch.load(next(folder.glob("*/*model_states.pt")), weights_only=False)["module"]


def after_a_load(engine, device, folder):
    engine.module.load_state_dict({name: torch.ones(WIDTH, WIDTH) for name, _ in engine.module.named_parameters()})
    return list(engine.module.parameters())


def after_masters_are_copied(engine, device, _):
    engine.optimizer.single_partition_of_fp32_groups[0].data.zero_()
    engine.optimizer.update_lp_params()
    return list(engine.module.parameters())


READERS = {
    "state_dict": lambda engine, *_: engine.module.state_dict(),
    "ema": lambda engine, *_: torch._foreach_mul(list(engine.module.parameters()), 0.5),
    "data": lambda engine, *_: [param.data.clone() for param in engine.module.parameters()],
    "deepcopy": lambda engine, *_: copy.deepcopy(first_weight(engine)),
    "new_tensor": lambda engine, *_: torch.ones(1).new_tensor(first_weight(engine)),
    "evaluation": lambda engine, *_: engine(batches(1)[0]),
    **{f.__name__: f for f in (on_another_stream, through_views_on_another_stream, past_torch_in_its_module)},
    **{f.__name__: f for f in (saved, after_a_load, after_masters_are_copied)},
}


def snapshot(values):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


class TestWeightStream(DistributedTest):
    """Leaving `simulate()` asserts that nothing was read before it had arrived."""

    device = "cpu"

    def test_each_module_waits_for_its_own_weights_alone(self):
        with simulate() as device, small_chunks(), engine_for(STREAMED, MODEL) as engine:
            forward_backward(engine, batches(1)[0])
            engine.step()
            sent = [operation for operation in device.timeline.operations if operation.name == "broadcast"][-8:]
            engine(batches(1)[0])
            blocks = [operation for operation in device.timeline.operations if operation.name == "tanh"][-4:]
        assert [sum(map(block.waits_for, sent)) for block in blocks] == [1, 3, 5, 7]

    @pytest.mark.parametrize("query", ["late", "early"])
    @pytest.mark.parametrize("zero", [{}, {"round_robin_gradients": True}], ids=["in_order", "round_robin"])
    def test_the_same_weights(self, zero, query):
        config = make_config(2, zero, {"overlap_gather": True})
        with simulate(query), small_chunks():
            run = train(config, {"hidden": (WIDTH, 7, 5 * WIDTH + 1)}, 3)
        assert_same(run, train(on_stock(config), {"hidden": (WIDTH, 7, 5 * WIDTH + 1)}, 3))

    @pytest.mark.parametrize("reader", READERS)
    def test_a_reader_between_steps_sees_the_new_weights(self, reader, tmp_path):
        def read(config, folder):
            with simulate() as device, small_chunks(), engine_for(config, MODEL) as engine:
                forward_backward(engine, batches(1)[0])
                engine.step()
                return snapshot(READERS[reader](engine, device, tmp_path / folder))

        torch.testing.assert_close(read(STREAMED, "fixed"), read(on_stock(STREAMED), "stock"), rtol=0, atol=0)

    @pytest.mark.parametrize("doubt", ["view", "compiler", "subclass"])
    def test_in_doubt_the_step_waits_for_all(self, doubt):
        with simulate(), small_chunks(), engine_for(STREAMED, MODEL) as engine:
            weight = engine.module.blocks[-1].down.weight
            taken = weight.detach() if doubt == "view" else weight
            if doubt == "subclass":
                weight.__class__ = type("Own", (torch.nn.Parameter,), {})
            forward_backward(engine, batches(1)[0])
            with mock.patch.object(torch._dynamo.convert_frame, "FRAME_COUNTER", int(doubt == "compiler")):
                engine.step()
            with torch._C.DisableTorchFunctionSubclass():
                assert torch.equal(taken, deepspeed.utils.safe_get_full_fp32_param(weight))
