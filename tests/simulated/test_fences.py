"""A quick test for every fence. scripts/dev/mutation_check.py shows that each fence has one here that needs it."""

from unittest import mock

import deepspeed
import pytest
import torch
from harness import DistributedTest
from harness.cpu_adam import PIECE, small_pieces
from harness.models import WIDTH
from harness.subject import mechanism
from harness.training import LAYER, batches, engine_for, forward_backward, make_config, train
from harness.variants import FP32_SUMS, KEPT_STOCK, OFFLOAD, variant
from simulator import simulate

SMALL = {"hidden": (WIDTH,) * 3, "bias": False}


def start_gather(device, engine):
    weight = engine.module.blocks[0].up.weight
    ((_, tensor, gathered),) = mechanism("zero3.all_gather").AllGatherer(0).start([weight], device.current_stream())
    return tensor, gathered


def micro_step(engine):
    forward_backward(engine, batches(1)[0])
    engine.step()


class TestFences(DistributedTest):
    """Leaving `simulate()` asserts that nothing raced."""

    device = "cpu"

    @pytest.mark.parametrize("buckets", [2, 4])
    def test_buckets_in_flight_stay_within_the_budget(self, buckets):
        with simulate() as device:
            reductions = device.Stream()
            budget = mechanism("zero12.reduce_budget").ReduceBudget(buckets * 4 * LAYER)
            for _ in range(8):
                bucket = torch.zeros(LAYER)
                reductions.wait_stream(device.current_stream())
                with device.stream(reductions):
                    bucket.neg_()
                bucket.record_stream(reductions)
                budget.add(mechanism("common.inflight_queue").FreedBucket(bucket.nbytes, reductions.record_event()))
                del bucket
        assert device.memory.peak_bytes == (buckets + 1) * 4 * LAYER  # and the one being filled

    def test_without_overlap(self):
        with simulate():
            train(make_config(2, {"overlap_comm": False}), SMALL, 1, expect_fix=True)

    def test_offload(self):
        with simulate():
            train(make_config(2, {"offload_optimizer": OFFLOAD}, {"reduce_budget": 0}), SMALL, 1, expect_fix=True)

    @pytest.mark.parametrize("hooked", [False, True])
    def test_a_bucket_from_several_streams(self, hooked):
        config, model = make_config(2, {"reduce_bucket_size": 3 * LAYER}), {**SMALL, "hidden": (WIDTH,) * 6}
        with simulate(), engine_for(config, {**model, "streams": 2}) as engine:
            if hooked:
                engine.module.blocks[0].up.weight.register_hook(lambda _: None)
            for _ in range(2):
                micro_step(engine)

    def test_metadata_is_read_when_it_has_come(self):
        with simulate() as device:
            assert mechanism("common.rank_sync").RankSync(None, device.Stream()).max([deepspeed.comm.get_rank()]) == [
                1
            ]
            all_reduce = [operation for operation in device.timeline.operations if operation.name == "all_reduce"][-1]
            assert all_reduce.done_by(device.timeline.host)

    def test_metadata_takes_no_memory_that_compute_still_reads(self):
        with simulate() as device:
            ranks = mechanism("common.rank_sync").RankSync(None, stream := device.Stream())
            for count in (2, 100):
                device.synchronize()
                with device.stream(stream):
                    gradient = torch.ones(400)
                device.synchronize()
                gradient.sum()
                del gradient
                assert ranks.max([deepspeed.comm.get_rank()] * count) == [1] * count

    @pytest.mark.parametrize("stage", [2, 3])
    def test_training(self, stage):
        with simulate():
            train(make_config(stage, {"reduce_bucket_size": LAYER}, {"reduce_budget": 0}), SMALL, 1, expect_fix=True)

    def test_oversized_gradients_from_side_streams(self):
        with simulate():
            train(make_config(2), {"hidden": (WIDTH, 5 * WIDTH, WIDTH), "streams": 2}, 1, expect_fix=True)

    def test_gradient_from_an_earlier_micro_batch_on_another_stream(self):
        def allocate_there(_):
            with device.stream(side):
                torch.zeros(LAYER)

        with simulate() as device, engine_for(make_config(1), SMALL) as engine:
            side, batch = device.Stream(), batches(1)[0].requires_grad_()
            side.wait_stream(device.current_stream())
            with device.stream(side):
                micro_step(engine)
            device.synchronize()
            batch.register_hook(allocate_there)
            forward_backward(engine, batch)

    def test_gather_that_nobody_claims(self):
        with simulate() as device, engine_for(make_config(3), SMALL) as engine:
            start_gather(device, engine)
            torch.zeros(LAYER)

    def test_weight_read_on_another_stream(self):
        with simulate() as device, engine_for(make_config(3), SMALL) as engine:
            tensor, gathered = start_gather(device, engine)
            with device.stream(device.Stream()):
                gathered.wait(device.current_stream())
                tensor.sum()
            del tensor, gathered
            torch.zeros(LAYER)

    def test_shard_written_under_its_gather(self):
        with simulate() as device, engine_for(make_config(3), SMALL) as engine:
            weight, states = engine.module.blocks[0].up.weight, mechanism("zero3.param")
            states.ParamStates(mechanism("zero3.all_gather").AllGatherer(0)).prefetch(
                {weight.ds_id: weight}, device.current_stream()
            )
            tensor = weight.ds_gathered.private_copy  # noqa: F841 (its death would order the write too)
            weight.ds_gathered.discard()
            weight.ds_tensor.zero_()

    @pytest.mark.parametrize("overlap", [True, None])
    def test_hook_reads_the_gradient_of_an_earlier_bucket(self, overlap):
        config = make_config(2, {"reduce_bucket_size": LAYER // 2, "overlap_comm": overlap}, {"reduce_budget": "1GB"})
        with simulate(), engine_for(config, SMALL) as engine:
            blocks, norms = engine.module.blocks, []
            # The last rank owns these, and so still has their gradients. Overlap leaves the newest bucket in flight.
            reduced = blocks[2].down.weight if overlap else blocks[1].down.weight
            blocks[1].register_full_backward_hook(
                lambda *_: norms.append(reduced.grad is not None and reduced.grad.norm())
            )
            for _ in range(3):  # the first backward waits for each bucket anyway
                micro_step(engine)
        assert torch.is_tensor(norms[-1]) == (deepspeed.comm.get_rank() == 1)

    def test_backend_that_coalesces_asynchronously(self):
        def gather(outputs, shards, _):
            return deepspeed.comm.all_gather_into_tensor(outputs[0], shards[0], async_op=True)

        with simulate():
            output, group = torch.empty(2), mock.Mock(all_gather_single_coalesced=gather)
            mechanism("common.collectives").all_gather_coalesced([output], [torch.ones(1)], group)
            assert output.tolist() == [1, 1] and output.sum() == 2

    def test_metadata_that_is_read_later(self):
        def all_reduce(tensor, **_):
            return mock.Mock(wait=lambda: tensor.copy_(torch.tensor([9, -1])))

        with mock.patch.object(deepspeed.comm, "all_reduce", all_reduce):
            assert mechanism("common.rank_sync").RankSync(None).start_polled_max([5, -5]).result() == [9, -1]

    def test_metadata_that_holds_up_only_the_gather_stream(self):
        """As on NCCL. The rank polls an event, which a late device would never pass."""
        with (
            simulate("early"),
            mock.patch.object(mechanism("common.rank_sync"), "blocks_the_host", return_value=False),
            mock.patch.object(deepspeed.comm, "all_reduce", wraps=deepspeed.comm.all_reduce) as all_reduce,
        ):
            train(make_config(3), SMALL, expect_fix=True)
        assert all_reduce.called and not any(call.kwargs.get("async_op") for call in all_reduce.call_args_list)

    def test_stock_gather_after_a_step(self):
        config, _ = variant(KEPT_STOCK, "all_reduce", 3)
        with simulate(), engine_for({**config, "gradient_accumulation_steps": 1}, SMALL) as engine:
            micro_step(engine)
            engine.module.blocks[0](batches(1)[0])  # not the whole model, so no pass begins

    def test_stock_gather_after_an_edit(self):
        with simulate(), engine_for(variant(KEPT_STOCK, "all_reduce", 3)[0], SMALL) as engine:
            for _ in range(3):  # recording the trace makes the host wait
                micro_step(engine)
            weight = engine.module.blocks[0].up.weight
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.zero_()
            engine(batches(1)[0])

    def test_backward_that_reaches_no_weight(self):
        with simulate(), engine_for(make_config(2), SMALL) as engine:
            micro_step(engine)
            forward_backward(engine, batches(1)[0])
            gradients = list(engine.optimizer.averaged_gradients[0])
            engine.step()
            torch.cat([gradient.view(-1) for gradient in gradients])
            del gradients
            mechanism("common.upstream_state").mark_boundary(engine.optimizer, False)
            engine.optimizer.overlapping_partition_gradients_reduce_epilogue()

    def test_zero3_backward_that_reaches_no_weight(self):
        with simulate(), engine_for(make_config(3, gradient_accumulation_steps=1), SMALL) as engine:
            micro_step(engine)
            engine.optimizer.overlapping_partition_gradients_reduce_epilogue()

    def test_zero3_backward_with_nothing_planned_or_sent(self):
        with simulate(), engine_for(make_config(3), SMALL) as engine:
            engine.optimizer.grad_partitions_flat_buffer.sum()  # as an update would
            mechanism("common.upstream_state").mark_boundary(engine.optimizer, True)
            engine.optimizer.overlapping_partition_gradients_reduce_epilogue()

    def test_zero3_overflow_check_of_a_weight_with_no_gradient(self):
        config = make_config(3, gradient_accumulation_steps=1, fp16={"enabled": True, "loss_scale": 8})
        with simulate():
            train(config, {**SMALL, "skipped": [1]}, 1, expect_fix=True)

    def test_zero3_gradient_partition_that_comes_and_goes(self):
        with simulate() as device, engine_for(make_config(3, gradient_accumulation_steps=1), SMALL) as engine:
            optimizer = engine.optimizer
            for _ in range(mechanism("zero3.gradient_partition")._STEPS_WITH_A_COPY):  # which would wait
                optimizer.reducer.partition.drop()
                optimizer.reducer.partition.restore()
            with device.stream(optimizer.reduce_and_partition_stream):
                optimizer.grad_partitions_flat_buffer.add_(1)
            optimizer.reducer.partition.drop()
            torch.zeros(LAYER)

    def test_unmanaged_step_waits_for_the_deferred_reductions(self):
        with simulate(), engine_for(make_config(2, managed_gradient_accumulation=False), SMALL) as engine:
            micro_step(engine)

    def test_offloaded_gradients_are_on_the_host_after_backward(self):
        config = make_config(2, {"offload_optimizer": OFFLOAD}, gradient_accumulation_steps=1, **FP32_SUMS)
        with simulate() as device, engine_for(config, SMALL) as engine:
            forward_backward(engine, batches(1, torch.bfloat16)[0])
            on_host = device.memory.block(engine.optimizer.single_partition_of_fp32_groups[0].grad)
            assert on_host.accesses
            assert all(access.operation.done_by(device.timeline.host) for access in on_host.accesses)


def piecewise_adam(numel):
    """Returns a step, with a kernel that does nothing and no help from the device."""
    adam = mechanism("offload.adam")
    pieces = mechanism("offload.pieces").PiecewiseAdam(_Adam(), numel, weights_are_offloaded=False)
    tensors, settings = adam.AdamTensors(*torch.zeros(4, numel)), adam.AdamStep(1, 0.1, 0.9, 0.9, 1e-8, 0.0, True)
    return lambda weights: pieces.step(settings, tensors, 1.0, weights, None)


class _Adam:
    optimizer_id, opt_id, adam_w_mode, ds_opt_adam = 1, 0, True, mock.Mock()


class TestFencesOfTheOffloadedUpdate(DistributedTest):
    device = "cpu"

    def test_new_weights_go_up_through_few_buffers_and_are_there_on_return(self):
        with simulate() as device, small_pieces(), mock.patch.object(device, "is_pinned", lambda _: False):
            piecewise_adam(5 * PIECE)(weights := torch.zeros(5 * PIECE))
            weights.sum()

    def test_new_weights_wait_for_a_reader_of_the_old(self):
        pieces = mechanism("offload.pieces")
        send = pieces._Uploads.send
        with simulate() as device, small_pieces():
            step, weights, host = piecewise_adam(PIECE), torch.zeros(PIECE), device.Stream()

            def on_the_host(*args):
                with device.stream(host):
                    send(*args)

            device.synchronize()
            weights.sum()
            with mock.patch.object(pieces._Uploads, "send", on_the_host):
                step(weights)

    def test_gradients_are_upcast_once_they_have_arrived(self):
        with simulate() as device:
            master, buffer = torch.zeros(LAYER), torch.zeros(LAYER, dtype=torch.bfloat16)
            master.grad = torch.zeros(LAYER)
            gradients = mechanism("offload.gradients").HostGradients(None, {master: buffer}, False, mock.Mock(), None)
            device.synchronize()
            with device.stream(device.Stream()):
                buffer.fill_(1)
            gradients.upcast()

    def test_gradients_are_upcast_once_the_thread_has_copied_them(self):
        with simulate():
            master, buffer = torch.zeros(LAYER), torch.zeros(LAYER, dtype=torch.bfloat16)
            master.grad = torch.zeros(LAYER)
            copies = mechanism("zero12.host_copies").HostCopies(mock.Mock(), overlaps=True)
            gradients = mechanism("offload.gradients").HostGradients(
                None, {master: buffer}, False, mock.Mock(), copies
            )
            with mock.patch.object(copies, "_copy_after", lambda *_: buffer.fill_(1)):
                copies.start([], hooks_may_look=False)
            gradients.upcast()
            assert master.grad.all()

    def test_a_request_for_a_gradient_waits_for_the_thread(self):
        """Another optimizer than CPU Adam has no offloaded update to do that."""
        with simulate(), engine_for(make_config(2, {"offload_optimizer": OFFLOAD}), SMALL) as engine:
            micro_step(engine)
            copies, copied = engine.optimizer.reducer.host_copies, []
            with mock.patch.object(copies, "_copy_after", lambda _, own: copied.append(own)):
                copies.start("bucket", hooks_may_look=False)
            deepspeed.utils.safe_get_full_grad(engine.module.blocks[0].up.weight)
            assert copied == ["bucket"]

    def test_a_copy_that_hooks_may_look_at_follows_the_threads(self):
        with simulate():
            copies, order = mechanism("zero12.host_copies").HostCopies(mock.Mock(), overlaps=True), []
            copies._copy_after, copies._copy = lambda _, own: order.append(own), order.append
            copies.start("earlier", hooks_may_look=False)
            copies.start("later", hooks_may_look=True)
            assert order == ["earlier", "later"]

    def test_sums_leave_the_device_once_added_and_before_they_are_read(self):
        with simulate() as device:
            master, on_host = torch.zeros(LAYER), torch.zeros(LAYER, dtype=torch.bfloat16)
            optimizer = mock.Mock(single_partition_of_fp32_groups=[master])
            optimizer.configure_mock(params_in_partition=[[7]], get_param_id=int, grad_position={7: [0, 0, 0, LAYER]})
            optimizer.configure_mock(_offload_accumulated_param_ids={7}, _offload_partition_only_param_ids=set())
            optimizer.accumulated_grads_in_cpu = [on_host]
            engine = mock.Mock(_config=mock.Mock(gradient_accumulation_steps=2))
            sums = mechanism("offload.device_sums").DeviceSums(engine, optimizer, {master: on_host}, is_zero3=False)
            sums.grow(on_host.nbytes)
            device.synchronize()
            with device.stream(stream := device.Stream()):
                on_host.copy_(optimizer.accumulated_grads_in_cpu[0])
            sums.begin_step()
            assert not on_host.any()
            device.synchronize()
            with device.stream(stream):
                optimizer.accumulated_grads_in_cpu[0].add_(1)
            sums.shrink(0)
            with device.stream(stream):
                assert optimizer.accumulated_grads_in_cpu[0] is on_host and on_host.all()

    def test_memory_is_unpinned_after_its_last_copy(self):
        pinned, was_done = mechanism("offload.pinned"), []
        driver = {"_can_register": lambda: True, "_register": lambda *_: True, "_LEAST_BYTES": 1}
        driver["_unregister"] = lambda _: was_done.append(stream.last.done_by(device.timeline.host))
        with mock.patch.multiple(pinned, **driver):
            memory = pinned.zeros(LAYER, torch.float32)
            with simulate() as device:
                with device.stream(stream := device.Stream()):
                    torch.ones(1)
                del memory
        assert was_done == [True]
