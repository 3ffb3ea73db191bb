"""A deleted engine is freed with no `destroy()`, and whatever the user keeps goes on working."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.debug import debug_param2name
from harness import DistributedTest
from harness.lifetimes import ENGINES, USES, ZERO3, initialize, pipeline, step, survivors_after, watch
from harness.models import WIDTH, Stack
from harness.older_releases import is_at_most
from harness.training import batches, local_weights, make_config, on_stock
from harness.wrapped import Wrapped, wrap

STOCK_LEAKS_ALSO = set() if is_at_most("0.18.2") else {"engine"}


class TestFreed(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", ["stage0", "stage1_fp32_sums", "stage2", *ZERO3])
    def test_a_model_that_stores_its_loss(self, name):
        engine = initialize(ENGINES[name])
        USES["stored_loss"](engine, None)
        survivors = watch(engine)
        del engine
        assert survivors() == set()

    @pytest.mark.parametrize("use", ["forward_raised", "backward_raised"])
    @pytest.mark.parametrize("name", ["stage2", *ZERO3])
    def test_after_an_error(self, name, use):
        assert survivors_after(ENGINES[name], use) == set()

    @pytest.mark.parametrize(
        ("name", "use"), [("stage2", "state_dict"), ("stage3", "gathered"), ("stage0", "stored_loss")]
    )
    def test_stock_leaks(self, name, use):
        assert survivors_after(on_stock(ENGINES[name]), use) >= {"optimizer", *STOCK_LEAKS_ALSO}

    @pytest.mark.parametrize("name", ["stage0", "stage2", *ZERO3])
    def test_a_held_loss_keeps_only_the_weights(self, name):
        def survivors_with(config):
            engine = initialize(config)
            loss, survivors = step(engine), watch(engine)
            del engine
            held = survivors()
            del loss
            return held - {"weights"} - ({"optimizer"} if name == "stage0" else set()), survivors()

        assert survivors_with(ENGINES[name]) == (set(), set())
        leaked = survivors_with(on_stock(ENGINES[name]))[0]
        assert leaked & {"engine", "optimizer"} and leaked >= STOCK_LEAKS_ALSO

    @pytest.mark.parametrize("name", ZERO3)
    def test_a_held_loss_of_a_model_with_leaf_modules(self, name):
        engine = initialize(ENGINES[name], Stack(leaves=[1, 2]))
        loss, survivors = step(engine), watch(engine)
        del engine
        assert survivors() <= {"weights"} and loss.isfinite()

    @pytest.mark.parametrize("name", ["stage1", "stage1_fp32_sums", "stage2"])
    def test_a_new_engine_for_each_phase(self, name):
        config = {**ENGINES[name], "zero_optimization": {**ENGINES[name]["zero_optimization"], "overlap_comm": False}}
        module, optimizers = Stack(), []
        for _ in range(3):
            engine = initialize(config, module)
            step(engine)
            optimizers.append(weakref.ref(engine.optimizer))
        watch(engine)()
        assert [optimizer() is not None for optimizer in optimizers] == [False, False, True]
        assert safe_get_full_fp32_param(module.blocks[0].up.weight).any() and step(engine).isfinite()

    @pytest.mark.parametrize("name", ["stage1_fp32_sums", "stage2"])
    def test_master_weights_without_their_engine_are_an_error(self, name):
        weight = initialize(ENGINES[name]).module.blocks[0].up.weight
        gc.collect()
        with pytest.raises(RuntimeError, match="engine was deleted"):
            safe_get_full_fp32_param(weight)

    def test_an_engine_whose_trunk_another_has_taken_refuses_to_train(self):
        first, second = Stack(), Stack()
        second.blocks[0] = first.blocks[0]
        engines = [initialize(make_config(2, gradient_accumulation_steps=1), module) for module in (first, second)]
        step(engines[0])
        for use in (step, type(engines[1]).step):
            with pytest.raises(RuntimeError, match="destroyed when another engine began to train"):
                use(engines[1])
        assert step(engines[0]).isfinite()

    def test_zero3_inference(self):
        engine = initialize(make_config(3), trains=False)
        engine(batches(1)[0])
        survivors = watch(engine)
        del engine
        assert survivors() == set()

    def test_a_consolidated_state_dict_needs_no_collection(self):
        engine = initialize(ENGINES["stage3"])
        gc.disable()
        try:
            state = engine._zero3_consolidated_16bit_state_dict() or {"not rank 0": torch.ones(1)}
            references = [weakref.ref(tensor) for tensor in state.values()]
            del state
            assert [reference() for reference in references] == [None] * len(references)
        finally:
            gc.enable()

    @pytest.mark.parametrize("stage", [0, 1])
    def test_pipeline(self, stage):
        def cycle():
            survivors = watch(pipeline(make_config(stage, {"overlap_comm": False})))
            return survivors(), len(torch.distributed.distributed_c10d._world.pg_map)

        first = cycle()
        assert cycle() == first and first[0] == set()


class TestKept(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", ZERO3)
    @pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
    def test_a_part_of_a_zero3_model_goes_on_working(self, name, trains):
        engine = initialize(ENGINES[name], trains=trains)
        batch = batches(1, engine.get_data_types()[0])[0]
        with torch.no_grad():
            block = engine.module.blocks[1]
            expected = block(batch)
            del engine
            gc.collect()
            assert torch.equal(block(batch), expected)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("kept", ["module", "optimizer"])
    def test_it_keeps_its_engine_working(self, stage, kept):
        reference = initialize(on_stock(make_config(stage)))
        step(reference)
        engine = initialize(make_config(stage))
        handle, part = weakref.ref(engine), getattr(engine, kept)
        del engine
        step(initialize(make_config(stage)))  # another engine comes and goes
        gc.collect()
        step(handle())
        assert part is getattr(handle(), kept)
        assert torch.equal(local_weights(handle()), local_weights(reference))
        reference.destroy()

    @pytest.mark.parametrize("stage", [0, 2])
    def test_a_model_with_quantized_weights_can_be_moved(self, stage):
        if not is_at_most("0.19.6"):
            pytest.skip("stock can't move such a weight: it keeps a weak reference to each")
        model = Stack(frozen=[1])
        wrap(model.blocks[1].up)
        engine = initialize(make_config(stage), model)
        step(engine)
        model.to(engine.device)
        assert type(model.blocks[1].up.weight) is Wrapped and step(engine).isfinite()
        assert debug_param2name(model.blocks[0].up.weight) == "blocks.0.up.weight"

    def test_a_weight_alone_can_still_be_gathered(self):
        torch.manual_seed(0)
        expected = Stack(hidden=(WIDTH,) * 3).blocks[0].up.weight
        weight = initialize(make_config(3)).module.blocks[0].up.weight
        gc.collect()
        with deepspeed.zero.GatheredParameters(weight):
            assert torch.equal(weight, expected)
        weight.all_gather()
        assert torch.equal(weight, expected) and weight.ds_summary()["numel"] == 2 * weight.partition_numel()

    def test_the_users_own_closure_on_a_weight_is_left_alone(self):
        module = Stack(hidden=(WIDTH,))
        weight = module.blocks[0].up.weight
        weight.size_of_mine = lambda: weight.ds_numel
        initialize(make_config(3), module)
        assert weight.size_of_mine() == WIDTH * WIDTH

    def test_two_engines_may_train_different_weights_of_one_model(self):
        module = Stack(hidden=(WIDTH, WIDTH))
        first, second = (
            deepspeed.initialize(
                model=module,
                optimizer=torch.optim.SGD(block.parameters(), 0.1),
                config=make_config(1, {"overlap_comm": False}),
            )[0]
            for block in module.blocks
        )
        before = module.blocks[0].up.weight.clone()
        step(first)
        assert not torch.equal(module.blocks[0].up.weight, before)
        assert safe_get_full_fp32_param(module.blocks[0].up.weight) is not None and second.optimizer is not None

    @pytest.mark.parametrize(("first", "second"), [(1, 1), (2, 0)])
    def test_building_a_second_engine_leaves_the_first_training(self, first, second):
        def weights(tune):
            engine = initialize(tune(make_config(first, {"overlap_comm": False})))
            other = initialize(tune(make_config(second, {"overlap_comm": False})), engine.module)
            step(engine)
            other(batches(1)[0])
            return local_weights(engine)

        assert torch.equal(weights(dict), weights(on_stock))

    def test_an_inference_engine_beside_one_with_stock_gathers(self):
        config = {**ENGINES["stage3_stock_gathers"], "bf16": {}}
        engine = initialize(config)
        other = initialize(config, engine.module, trains=False)
        assert step(engine).isfinite() and other(batches(1)[0]).isfinite()

    def test_a_part_of_a_zero2_model_keeps_its_fp32_weights(self):
        block = initialize(make_config(2)).module.blocks[0]
        twin = copy.deepcopy(block)
        gc.collect()
        assert torch.equal(safe_get_full_fp32_param(block.up.weight), twin.up.weight)
        assert not twin._ds_owners

    def test_an_engine_stripped_by_hand_doesnt_hinder_the_next(self):
        stripped = initialize(make_config(3))
        del stripped.module, stripped.optimizer
        assert step(initialize(make_config(3))).isfinite()

    def test_backward_into_a_deleted_zero3_model_says_so(self):
        loss = initialize(make_config(3))(batches(1)[0])
        gc.collect()
        with pytest.raises(RuntimeError, match="was deleted"):
            loss.backward()
