"""The tests that can't run on an older DeepSpeed or torch, because of what stock lacks or gets wrong there."""

import re

import deepspeed
import torch
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.zero import stage_1_and_2
from packaging.version import Version

RELEASE = Version(Version(deepspeed.__version__).base_version)

# (the first release affected or "", the last, a pattern for the test's name, why)
SKIPS = [
    ("", "0.20.3", r"fp8_training", "stock lacks this feature"),
    ("", "0.19.9", r"away_from_forward|comes_and_goes", "stock doesn't tell which sums have begun, so they stay"),
    ("", "0.19.9", r"bare_optimizer|more read more", "stock steps on the last step's gradients"),
    (
        "",
        "0.19.9",
        r"sums_leave|reaches_the_host|sums_that_go_back|the_sums_go|collected_is_destroyed",
        "stock doesn't tell which sums have begun",
    ),
    ("", "0.19.9", r"not_fetched_back", "stock doesn't tell which sums have begun, so it still fetches them"),
    ("", "0.19.9", r"falls_idle.*in_a_hook", "stock doesn't zero a gradient after its step"),
    ("", "0.19.9", r"crosses_to_the_host_once.*\[2", "stock may keep its sums in a buffer of their own"),
    ("", "0.19.7", r"(offload_fp32_sums|fp16_with_fp32_sums)-1", "the fix stands down for ZeRO-1 with fp32 sums"),
    ("", "0.19.6", r"refused_as_on_stock\[collective", "the backward is refused with another error"),
    ("", "0.19.3", r"\[backward_outside_the_module", "stock's linear function can't gather in backward"),
    ("", "0.19.3", r"first_scheduled_between", "stock's linear function can't gather in backward"),
    ("", "0.19.4", r"own_uses.*unmanaged", "stock lacks this feature with offload"),
    ("", "0.19.3", r"unmanaged", "stock lacks this feature"),
    ("", "0.19.2", r"read_every_weight-3|hooks_taken_off|gather_after_an_edit", "stock can't gather after backward"),
    ("", "0.19.2", r"\[muon-", "the fix stands down for Muon"),
    ("", "0.15.4", r"no_sync_at_a_boundary", "stock lacks this feature"),
    ("", "0.19.0", r"\[coalesced-", "stock lacks this feature"),
    ("", "0.18.9", r"handed_back\[offload_states|reloads-zero3", "stock offloads only FusedAdam's state"),
    ("", "0.18.9", r"zero12_has_no_race|fits_where_stock_fits\[oversized", "stock's ZeRO-1/2 has races"),
    ("", "0.18.4", r"(a_leaf_whose|leaves_that).*stock_gathers", "stock's hooks can't serve such a leaf"),
    ("", "0.18.2", r"torch_style_backward|any_pairing|test_two_forwards|scripts\[loss_b", "stock lacks this feature"),
    ("", "0.18.2", r"(stock_leaks|only_the_weights)\[stage0", "stock hooks no output, and so doesn't leak here"),
    ("0.17.6", "0.18.2", r"stock_waits_at_every_launch", "stock waits at other places"),
    (
        "",
        "0.17.5",
        r"last_reductions_run|reductions_go_on|gradients_count",
        "every backward shows its gradients",
    ),
    ("", "0.17.3", r"test_same_bits", "stock's linear function fails on a frozen weight with a bias that trains"),
    ("", "0.17.1", r"interrupt_forward-3", "stock can't go on after an interrupted forward"),
    ("", "0.17.1", r"are_cast_keep", "stock lacks this feature"),
    ("0.16.4", "0.17.1", r"\[all_reduce_fetch", "stock fails with this setting"),
    ("", "0.19.7", r"kind_of_checkpointing\[.-deepspeed", "stock's checkpointing needs streams"),
    ("", "0.16.8", r"halve_gradients_together|partition\[vectorized", "stock lacks this feature"),
    ("", "0.16.4", r"overlap_unset-1|unsafe\[1-None|is_room\[True", "ZeRO-1 has no hooks without overlap_comm"),
    ("", "0.16.4", r"scripts\[with_a_gradient_of", "stock lends a weight only in the engine's own forward"),
]
SKIPS_BEFORE_TORCH_2_8 = [
    (r"\[(fp16|offload_overflow)", "gloo gets some fp16 sums wrong"),
    (r"coalesced_gather|cannot_coalesce|share_a_launch|takes_one_launch", "the fix coalesces nothing"),
    (r"checkpointing\[.-non_r|other_configs|script_overwrites|one_rank_alone_has", "a budget keeps only products"),
    (r"before_a_blocks_last_product|trains_holds_its_input", "nothing tells which hooks get a saved tensor"),
]


def is_at_most(release):
    return Version(release) >= RELEASE


def reason_to_skip(name):
    for pattern, why in SKIPS_BEFORE_TORCH_2_8 if Version(torch.__version__) < Version("2.8") else ():
        if re.search(pattern, name):
            return f"torch {torch.__version__}: {why}"
    affected = (rest for first, last, *rest in SKIPS if Version(first or "0") <= RELEASE <= Version(last))
    reasons = (why for pattern, why in affected if re.search(pattern, name))
    return next((f"DeepSpeed {deepspeed.__version__}: {why}" for why in reasons), None)


def stock_drops_micro_batches():
    """Whether its ZeRO-2 keeps only the last of each step."""
    return is_at_most("0.18.2") and not is_at_most("0.17.5")


def adapt_to_the_cpu():
    """Stock's faults that show only on a CPU would keep the tests from their subject. Precedes `init_distributed`."""
    if is_at_most("0.19.7"):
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
