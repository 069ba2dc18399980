"""The records that Python and the native code share. Every field is an i64."""

from enum import IntEnum

# Address space only: a page costs memory once it is touched. The odd cache line keeps the tops of
# the stacks from all falling into one cache set.
STACK_BYTES = 256 * 1024 + 64
SHARED_STRIDE = 1 << 20  # far more than a block has, so an overrun doesn't land in a neighbour
MAX_PENDING_COPIES = 2048  # one warp can fill the largest shared memory four bytes at a time
SHARED_WORDS = 6  # the operands of a matrix product
GARBAGE_BYTE = 0xFF  # NaN in every float type

Thread = IntEnum(
    "Thread",
    [
        "STATUS",
        "SITE",  # the line of LLVM IR at which it stopped
        "VALUE",  # what it gives to a shuffle; after a fault, the address
        "SOURCE",  # the lane that it takes from
        "RECEIVED",
        "TURN",  # how often it has shared words with its warp; they alternate between two banks
        *(f"WORD_{number}" for number in range(2 * SHARED_WORDS)),
        *(f"RESULT_{number}" for number in range(4)),
        "ID",
        "BLOCK_ID",
        "RANK",  # of its block in the cluster
        "ARRIVALS",  # at the cluster's barrier
        "WAITS",
        "COPIES",  # pending; they are listed at the far end of its stack
        "GROUPS",  # of copies that it has committed
        "STACK",
        "OTHER_STACK_POINTER",  # the scheduler's while the thread runs, and else its own
        "SHARED",
        "CLUSTER_IS_LIVE",  # the address of a flag for each block of its cluster
        "LAUNCH",
    ],
    start=0,
)

Launch = IntEnum(
    "Launch",
    [
        "ENTRY",
        "ARGUMENTS",
        "GRID",
        "CLUSTER",
        "SHARED_BYTES",
        "BUFFERS",  # the address of pairs of start and end
        "BUFFER_COUNT",
        "GLOBAL_WRITES",  # tells a wait that may yet end from one that cannot
    ],
    start=0,
)

Status = IntEnum(
    "Status",
    [
        # These three can run.
        "NEW",
        "READY",
        "PAUSED",
        # These wait for others.
        "AT_SHUFFLE",
        "AT_BARRIER",
        "AT_CLUSTER_WAIT",
        "EXITED",
        # The rest are faults.
        "ASSERTION_FAILED",
        "MISALIGNED",
        "OUTSIDE_SHARED_MEMORY",
        "OUTSIDE_BUFFERS",
        "NO_SUCH_PEER",
        "PEER_NOT_RUNNING",
        "UNPAIRED_CLUSTER_BARRIER",
        "TOO_MANY_COPIES",
    ],
    start=0,
)
