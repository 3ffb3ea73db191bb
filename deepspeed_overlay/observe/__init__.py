"""Follows the steps of a job that has asked for it by its environment, on stock DeepSpeed as with the fixes."""

RECORD_VARIABLE = "DS_OVERLAY_RECORD"
TRIAL_VARIABLE = "DS_OVERLAY_TRIAL"  # set by ds_overlay compare, to the folder for what the ranks find
TRIAL_STEPS_VARIABLE = "DS_OVERLAY_TRIAL_STEPS"
TRIAL_WARM_UP_VARIABLE = "DS_OVERLAY_TRIAL_WARM_UP"  # how many of those steps aren't timed

WARM_UP_STEPS = 3  # ZeRO-3 records its trace in the second micro-batch, and first follows it in the third
RECOMPUTATION_LABEL = "zero_overlay::recompute"
