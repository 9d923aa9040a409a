"""Every setting that depends on the size of the input image, in one table.

The fast solver's tuned schedules also use `BySize`, and are in `attacks/fast/tuning.py`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_SMALL_VALUE_COUNT = 1_000
MAX_MEDIUM_VALUE_COUNT = 20_000


class BySize[Value](NamedTuple):
    """One value for each size class."""

    small: Value  # MNIST: operator dispatch dominates the cost of a step
    medium: Value  # CIFAR-10
    large: Value  # ImageNet: a step is slow enough to limit the step counts

    def select(self, shape: Sequence[int]) -> Value:
        """Return the value for images of `shape`, which is C×H×W or N×C×H×W."""
        value_count = math.prod(shape[-3:])
        if value_count <= MAX_SMALL_VALUE_COUNT:
            return self.small
        return self.medium if value_count <= MAX_MEDIUM_VALUE_COUNT else self.large


# Engine
STEPS_PER_CHUNK = BySize(10, 10, 4)  # between progress reports
USE_BFLOAT16 = BySize(False, True, True)  # on a CPU that supports it
DETERMINISM_CHECK_COUNT = BySize(4, 4, 1)  # repeated forward passes
EOT_GRADIENT_SAMPLE_COUNT = BySize(8, 6, 3)  # averaged for one gradient
EOT_CONFIRMATION_SAMPLE_COUNT = BySize(100, 64, 32)  # to accept a candidate during the search
EOT_VERIFICATION_SAMPLE_COUNT = BySize(400, 300, 100)  # to verify the final image

# The paper's solver at a fixed c, and the baselines
FIXED_C_STEP_COUNT = BySize(300, 300, 100)
FIXED_C_STEP_NORM = BySize(1.1, 0.5, 0.5)  # L2 norm of one Adam step; MNIST needs a larger δ
FGSM_EPSILON_BATCH_SIZE = BySize(15, 15, 1)
SQUARE_QUERY_COUNT = BySize(3000, 3000, 1000)
SUPPORTS_JSMA = BySize(True, True, False)

# Evaluation
ACCURACY_SAMPLE_COUNT = BySize(200, 100, 8)  # the clean-accuracy check takes under a second
AUDIT_QUERY_COUNT = BySize(500, 500, 100)  # of the gradient-free attack that checks a result
SHORT_AUDIT_QUERY_COUNT = BySize(100, 100, 30)  # where an image lies well beyond a known ε
PATH_INTEGRAL_POINT_COUNT = BySize(32, 32, 16)
ATTACKS_PER_WRITE = BySize(63, 48, 1)  # fills the engine's batches, and bounds lost work
# The ε at which papers report robust accuracy, as fractions in text. The last is the usual one.
USUAL_EPSILONS = BySize(
    {"linf": ("0.1", "0.2", "0.3"), "l2": ("1", "2", "3"), "l0": ("5", "10", "15")},
    {"linf": ("2/255", "4/255", "8/255"), "l2": ("0.1", "0.25", "0.5"), "l0": ("1", "5", "10")},
    {"linf": ("1/255", "2/255", "4/255"), "l2": ("0.5", "1", "3"), "l0": ("50", "100", "200")},
)

# Experiments
LOGIT_SCALE_SAMPLE_COUNT = BySize(8, 8, 1)
BATCHING_SAVES_TIME = BySize(True, True, False)
PREVIEW_STEP_COUNT = BySize(20, 20, 8)  # at a fixed c, while a slider is dragged
LECTURE_STEP_COUNT = BySize(200, 200, 50)  # the paper's solver on the Design choices page
LOGIT_PATH_POINTS_PER_UNIT = BySize(100, 100, 12)
PROPAGATION_POINT_COUNT = BySize(21, 21, 11)  # values of α on the Inside the network page
OBJECTIVE_PATH_POINT_COUNT = BySize(36, 36, 6)
DECISION_MAP_RESOLUTION = BySize(31, 31, 11)

# Pages
MAX_DESCENT_FRAME_COUNT = BySize(40, 30, 12)
SUBSAMPLE_L0_ROUNDS = BySize(False, False, True)
SHOW_INTERMEDIATE_RESULTS = BySize(False, False, True)
C_SERIES_STRIDE = BySize(1, 1, 3)  # the Attack page's c slider keeps every nth value
SEARCH_MINIMUM_C = BySize(True, True, False)
USE_SINGLE_THREAD = BySize(True, False, False)  # for a batch of one image
CLASSIFY_WITHOUT_SCHEDULER = BySize(True, False, False)  # quicker than waiting for a time slice
IS_ATTACK_QUICK = BySize(True, True, False)  # the fast solver's, which then overtakes other jobs
LIMIT_CONCURRENT_JOBS = BySize(False, False, True)  # of experiments, to bound the server's memory
CONFIRM_SLOW_JOBS = BySize(False, True, True)
