"""The largest sizes that a buffer accepts. Each is far above real use."""

from fox_kernels.state import MAX_CAPACITY

CAPACITY = MAX_CAPACITY  # slots are int32
BATCH_SIZE = 2**24
N_STEPS = 10_000
NUM_ENVS = 2**16
COOLDOWN = MAX_CAPACITY  # no window could last longer
ROW_BYTES = 2**30
