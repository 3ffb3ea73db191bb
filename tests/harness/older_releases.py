"""The tests that can't run on an older DeepSpeed, because of what stock lacks or gets wrong there."""

import re

import deepspeed
import torch
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.zero import stage_1_and_2
from packaging.version import Version

# (the newest release affected, a pattern for the test's name, why)
SKIPS = [
    ("0.19.9", r"pairing\[(stage2_offload|stage3_stock_gathers)", "a second backward replaces the first's gradients"),
    ("0.19.9", r"away_from_forward|comes_and_goes", "stock doesn't tell which sums have begun, so their memory stays"),
    ("0.19.6", r"refused_as_on_stock\[collective", "the backward is refused with another error"),
    ("0.18.7", r"\[coalesced-|unmanaged|reaches_no_weight", "stock lacks this feature"),
    ("0.18.7", r"\[backward_outside_the_module", "stock's linear function can't gather in backward"),
    ("0.18.7", r"handed_back\[offload_states", "stock offloads only FusedAdam's state"),
    ("0.18.7", r"read_every_weight-3|hooks_taken_off|gather_after_an_edit", "stock can't gather just after backward"),
    ("0.18.7", r"zero12_has_no_race|fits_where_stock_fits\[oversized", "stock's ZeRO-1/2 has races"),
    ("0.19.6", r"(offload_fp32_sums|fp16_with_fp32_sums)-1", "the ring stands down for ZeRO-1 with fp32 sums"),
    ("0.18.7", r"keeps_changing.*offload|two_last_backwards", "stock's offload drops all but a step's first and last"),
    ("0.18.7", r"\[muon-", "the fix stands down for Muon"),
]


def is_at_most(release):
    return Version(Version(deepspeed.__version__).base_version) <= Version(release)


def reason_to_skip(name):
    reasons = (why for newest, pattern, why in SKIPS if is_at_most(newest) and re.search(pattern, name))
    return next((f"DeepSpeed {deepspeed.__version__}: {why}" for why in reasons), None)


def stock_drops_micro_batches():
    """Whether its ZeRO-2 keeps only the last of each step."""
    return is_at_most("0.18.2") and not is_at_most("0.17.5")


def mend_the_reference():
    """Lets an engine without the fixes serve as one. tests/releases compares with stock as it is."""
    optimizer = stage_1_and_2.DeepSpeedZeroOptimizer
    epilogue = optimizer.independent_gradient_partition_epilogue

    def summing(self):
        groups = [] if self.ring_reduction else [i for i, sums in self.all_grad_tensors.items() if sums is not None]
        for group in groups:
            self.averaged_gradients[group] = []
        epilogue(self)
        for group in groups:
            self.averaged_gradients[group] = self.averaged_gradients[group] or None

    if stock_drops_micro_batches():
        optimizer.independent_gradient_partition_epilogue = summing


def adapt_to_the_cpu():
    """Stock's faults that show only on a CPU would keep the tests from their subject. Precedes `init_distributed`."""
    if is_at_most("0.19.6"):
        TorchBackend.get_all_gather_function = classmethod(lambda _: _finished_gather)
    if not stage_1_and_2.split_half_float_double([torch.ones(1)]):  # or no scattered gradient would be reduced
        stage_1_and_2.split_half_float_double = lambda tensors: [
            [tensor for tensor in tensors if tensor.dtype == dtype]
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors)
        ]


@torch.no_grad()  # gloo can't gather into a weight
def _finished_gather(*args, **kwargs):
    """These releases wait only for the last of several gathers, and gloo finishes them in any order."""
    work = torch.distributed.all_gather_into_tensor(*args, **kwargs)
    if work is not None:
        work.wait()
    return work
