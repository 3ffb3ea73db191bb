"""The lean linear function gives the bits of DeepSpeed's own, on the device's real kernels."""

import contextlib
import functools
import itertools
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from harness import DistributedTest
from harness.linear import assert_trains_as_stock, on_sequences, with_zero3_linear
from harness.models import WIDTH, Stack
from harness.scenarios import with_block
from harness.subject import mechanism
from harness.training import batches, engine_for, make_config, on_stock
from torch import nn

INPUTS = {
    "matrix": lambda x: x[0, 0],
    "sequences": lambda x: x[0],
    "four_dimensions": lambda x: x,
    "transposed": lambda x: x[0].transpose(0, 1),
    "no_rows": lambda x: x[0, :, :0],
}


def lean(*args):
    return mechanism("zero3.linear").lean_linear(*args)


def stock(*args):
    return super(torch.autograd.Function, LinearFunctionForZeroStage3).apply(*args)


def operands(dtype=torch.float32, shape="sequences"):
    torch.manual_seed(0)
    random = functools.partial(torch.randn, dtype=dtype, device=get_accelerator().current_device_name())
    return INPUTS[shape](random(2, 3, 65, 96)), random(80, 96), random(80)


def results(function, tensors, trained=(True, True, True), around_backward=contextlib.nullcontext):
    leaves = [t if t is None else t.detach().requires_grad_(flag) for t, flag in zip(tensors, trained, strict=True)]
    output = function(*leaves)
    gradient = output.detach().transpose(0, 1).contiguous().transpose(0, 1).sin()  # as attention's, not contiguous
    with around_backward():
        output.backward(gradient)
    return [output, *(leaf.grad for leaf in leaves if leaf is not None)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def node_names(output):
    seen, todo = set(), [output.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo.extend(child for child, _ in node.next_functions)
    return [node.name() for node in seen]


class TestKernels(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_same_bits(self, dtype):
        for shape, has_bias in itertools.product(INPUTS, (True, False)):
            x, weight, bias = operands(getattr(torch, dtype), shape)
            tensors = x, weight, bias if has_bias else None
            for trained in (True, True, True), (False, True, False), (True, False, True):
                assert_same_bits(results(lean, tensors, trained), results(stock, tensors, trained))

    def test_backward_called_under_autocast(self):
        autocast = functools.partial(torch.autocast, get_accelerator().device_name(), torch.bfloat16)
        assert_same_bits(results(lean, operands(), around_backward=autocast), results(stock, operands()))

    def test_second_derivatives(self):
        tensors = [tensor.requires_grad_() for tensor in operands(torch.float64)]
        assert torch.autograd.gradgradcheck(lean, tensors, fast_mode=True)

    def test_batched_backward(self):
        def jacobian(function):
            x, weight, bias = operands()
            layer = functools.partial(function, x[:2, :2])
            return torch.autograd.functional.jacobian(lambda w: layer(w, bias).sum((0, 1)), weight, vectorize=True)

        assert_same_bits(jacobian(lean), jacobian(stock))

    def test_compiled_as_a_frame_of_its_own(self):
        with torch.compiler.set_stance("default"):
            compiled = torch.compile(torch.compiler.disable(lean, recursive=False), backend="aot_eager")
            actual = results(lambda *args: torch.compile(lambda: compiled(*args), backend="aot_eager")(), operands())
        torch.compiler.reset()
        torch.testing.assert_close(actual, results(stock, operands()))


class Spied(nn.Module):
    """Uses a linear layer's output both as the layer returned it and as its caller got it."""

    def __init__(self, spy, seen=None):
        super().__init__()
        self.seen = [] if seen is None else seen
        self.linear = spy(self.seen)

    def forward(self, x):
        returned = self.linear(x)
        return x + returned.sin() + returned.cos() + self.seen.pop().tanh()


def by_hook(seen):
    linear = nn.Linear(WIDTH, WIDTH)
    linear.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    return linear


def by_passing_hook(seen):
    def hook_this_call(linear, _):
        def keep(_module, _inputs, output):
            seen.append(output)
            handle.remove()

        handle = linear.register_forward_hook(keep, prepend=True)

    linear = nn.Linear(WIDTH, WIDTH)
    linear.register_forward_pre_hook(hook_this_call)
    return linear


def by_subclass(seen):
    class Keeping(nn.Linear):
        def forward(self, x):
            seen.append(super().forward(x))
            return seen[-1]

    return Keeping(WIDTH, WIDTH)


def by_attribute(seen):
    linear = nn.Linear(WIDTH, WIDTH)
    linear.forward = lambda x: seen.append(nn.Linear.forward(linear, x)) or seen[-1]
    return linear


class Escaping(nn.Module):
    """Its product leaves by a side door, and so runs backward when the module has released its weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH, requires_grad=False)

    def forward(self, x, keep):
        keep(nn.functional.linear(x, self.weight))


class WithEscaping(Stack):
    def __init__(self):
        super().__init__()
        self.escaping = Escaping()

    def forward(self, x):
        products = []
        self.escaping(self.blocks[0](x), products.append)
        return super().forward(products[0])


MODELS = {
    "output_changed_in_place": with_block(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))),
    "output_kept_by_a_hook": with_block(lambda: Spied(by_hook)),
    "output_kept_by_a_hook_that_leaves": with_block(lambda: Spied(by_passing_hook)),
    "output_kept_by_a_subclass": with_block(lambda: Spied(by_subclass)),
    "output_kept_by_a_replaced_forward": with_block(lambda: Spied(by_attribute)),
    "backward_outside_the_module": WithEscaping,
}


class TestInZero3(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("name", MODELS)
    def test_matches_stock(self, name):
        assert_trains_as_stock(MODELS[name])

    def test_forward_replaced_on_torchs_class(self):
        seen, forward = [], nn.Linear.forward

        @functools.wraps(forward)
        def keeping(linear, x):
            seen[:] = [forward(linear, x)]
            return seen[0]

        with mock.patch.object(nn.Linear, "forward", keeping):
            assert_trains_as_stock(with_block(lambda: Spied(lambda _: nn.Linear(WIDTH, WIDTH), seen)))

    def test_a_plain_layer_has_no_mark_at_its_output(self):
        with with_zero3_linear(), engine_for(make_config(3)) as engine:
            output = engine.module.blocks[0].up(batches(1)[0].requires_grad_())
        assert node_names(output).count("_OnBackwardBackward") == 1
        assert output.grad_fn.name() == "_LeanLinearBackward"

    def test_an_engine_without_the_fix_keeps_deepspeeds_function(self):
        with with_zero3_linear(), engine_for(on_stock(make_config(3))) as engine:
            names = node_names(engine(batches(1)[0]))
        assert "LinearFunctionForZeroStage3Backward" in names and "_LeanLinearBackward" not in names

    def test_weight_gathered_for_one_node_is_released(self):
        with with_zero3_linear(), engine_for(make_config(3), WithEscaping) as engine:
            on_sequences(engine, batches(1)[0])
            weight = engine.module.escaping.weight
            assert weight.ds_status is deepspeed.zero.partition_parameters.ZeroParamStatus.NOT_AVAILABLE
