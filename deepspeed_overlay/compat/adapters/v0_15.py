"""DeepSpeed 0.15: no AutoTP in training, and no ``no_sync``."""

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ...seams import FREE, RELEASE, RING

RING.up_to("0.15.4").supply(DeepSpeedEngine, "autotp_size", lambda self: 0)
RING.up_to("0.15.4").supply(DeepSpeedEngine, "inside_no_sync_ctxt", False)
RELEASE.up_to("0.15.4").move(DeepSpeedZeRoOffload, "_register_deepspeed_module", "_register_hooks_recursively")
FREE.up_to("0.15.4").move(DeepSpeedEngine, "_replace_module_consolidated_state_dict", None)
