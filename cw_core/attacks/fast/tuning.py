"""Every tuned constant of the fast solver, with its reason.

An EMA weight is the weight of the newest value in an exponential moving average: Adam's 1 − β.
A softmax temperature smooths the maximum in f, and is relative to the standard deviation of the
logits.
"""

import math
from typing import Final, NamedTuple

from cw_core.attacks.fast.optimiser import Cosine, Geometric
from cw_core.engine.problem import QUANTIZATION_STEP, Norm
from cw_core.size_policy import BySize

# The last steps of a run are too small for bfloat16. A short run never takes such small steps.
LOW_PRECISION_FRACTION = 0.8
MIN_STEPS_FOR_FULL_PRECISION = 20


class RunConfig(NamedTuple):
    """One run: a descent from x + noise or, with `warm_start`, from the best image + noise."""

    step_count: int
    warm_start: bool = False
    noise_std: float = 0
    relative_noise_std: float = 0  # additional noise, in units of the best δ's root mean square
    schedule_fraction: float = 1  # below 1, the run skips the large steps that start each schedule
    overshoot_scale: float = 1  # L2: multiplies L2.OVERSHOOT
    temperature_scale: float = 1  # multiplies each softmax temperature, via `Problem.logit_std`
    init_norm: Norm | None = None  # attacked first, since it leads to another local minimum
    class_rank: int | None = None  # untargeted: attack only the other class of this logit rank
    elimination_rounds: int = 0  # L0

    @property
    def low_precision_steps(self) -> int:
        """The number of initial steps that may use the bfloat16 model."""
        if self.step_count < MIN_STEPS_FOR_FULL_PRECISION:
            return self.step_count
        return int(LOW_PRECISION_FRACTION * self.step_count)


# Every image gets these runs. A short one comes first, so that a good result is available early.
# The larger the input, the more one long run gains over several short ones.
INITIAL_RUNS = BySize[dict[Norm, tuple[RunConfig, ...]]](
    small={
        "l2": (
            RunConfig(20, overshoot_scale=5),
            RunConfig(20, warm_start=True, schedule_fraction=0.8),
        ),
        "linf": (RunConfig(20), RunConfig(36, warm_start=True)),
        "l0": (RunConfig(40, elimination_rounds=4), RunConfig(40, warm_start=True)),
    },
    medium={
        "l2": (RunConfig(12, overshoot_scale=10), RunConfig(50)),
        "linf": (RunConfig(20), RunConfig(70, warm_start=True)),
        "l0": (RunConfig(100, elimination_rounds=5), RunConfig(50, warm_start=True)),
    },
    large={
        "l2": (RunConfig(10, overshoot_scale=20), RunConfig(34, warm_start=True)),
        "linf": (RunConfig(16), RunConfig(50, warm_start=True)),
        "l0": (RunConfig(84, elimination_rounds=4),),
    },
)
# Untargeted, each class is a local minimum, and among many the runner-up is often not the nearest.
# The likeliest classes then lie several standard deviations apart, so the usual temperatures select
# the runner-up at once. This extra initial run starts at a temperature near 1.7, which does not.
MANY_CLASS_COUNT = 100
MANY_CLASS_RUNS = {
    "l2": RunConfig(30, overshoot_scale=5, temperature_scale=6),
    "linf": RunConfig(30, temperature_scale=8),
    "l0": RunConfig(84, temperature_scale=3, elimination_rounds=4),
}
# These follow in an endless cycle, ordered by how much they improved results on robust models.
RESTART_RUNS = {
    "l2": (
        RunConfig(30, noise_std=0.1, init_norm="linf"),
        RunConfig(30, noise_std=0.6),
        RunConfig(40, noise_std=0.6, init_norm="linf"),
        RunConfig(30, warm_start=True, relative_noise_std=1, schedule_fraction=0.8),
        RunConfig(40, noise_std=0.3, init_norm="linf"),
        RunConfig(40, noise_std=0.3, init_norm="l0"),
        RunConfig(30, warm_start=True, relative_noise_std=1, schedule_fraction=0.8),
    ),
    "linf": (
        RunConfig(50, noise_std=0.6),
        RunConfig(60, relative_noise_std=3),
        RunConfig(80, noise_std=2),
        RunConfig(60, warm_start=True, relative_noise_std=1),
    ),
    "l0": (
        RunConfig(40, noise_std=0.3, init_norm="linf"),
        RunConfig(40, noise_std=0.6),
        RunConfig(60, noise_std=0.3, init_norm="linf", elimination_rounds=4),
        RunConfig(60, warm_start=True, relative_noise_std=3),
        RunConfig(40, noise_std=0.3, init_norm="l2"),
        RunConfig(40, noise_std=0.25),
    ),
}


class Restarts:
    INIT_NORM_FRACTION = 0.5  # of a run's steps: each of the two norms needs a whole descent
    MIN_NOISE_STD = QUANTIZATION_STEP  # quantisation would remove most of any weaker noise
    MAX_NOISE_STD = 1  # the width of the box: stronger noise is mostly clipped
    MAX_CLASS_RANK = 9  # as many classes as AutoAttack targets
    SINGLE_CLASS_STEP_COUNT = 20  # short, since up to MAX_CLASS_RANK classes get a run each


class Sources:
    """Comparing gradient sources, by the distances of one short run."""

    MAX_DISTANCE_RATIO = 1.2  # to the best: sources of equal quality differ by less
    WIN_RATIO = 0.85  # to a gradient that passed its check: a surrogate seldom gets there by chance
    # To the margin's deficit at x. A short run often stops before the boundary of a distant image,
    # while a worse gradient overshoots and succeeds.
    MAX_DEFICIT_RATIO = 0.5


class EarlyStoppingConfig(NamedTuple):
    """When an image gets no further restart."""

    # Steps without improvement, for 0, 1, and 2 or more signs of nonlinearity.
    max_stalled_steps: tuple[int, int, int]
    min_relative_improvement: float  # of the distance
    max_steps: int
    max_failed_steps: int  # replaces `max_steps` until the image has an adversarial example
    is_thorough: bool = False  # add runs for each of the likeliest classes, and for each surrogate
    is_adaptive: bool = True  # check the gradient, and replace it where that fails


DEFAULT_STOPPING = EarlyStoppingConfig(
    (0, 30, 240), min_relative_improvement=0.03, max_steps=440, max_failed_steps=1500
)
EVALUATION_STOPPING = {  # L∞ has the fewest local minima, and L0 the most
    norm: EarlyStoppingConfig(
        (200, 300, nonlinear_steps),
        min_relative_improvement=0.005,
        max_steps=2000,
        max_failed_steps=3000,
        is_thorough=True,
    )
    for norm, nonlinear_steps in {"linf": 500, "l2": 650, "l0": 1200}.items()
}
NAIVE_STOPPING = EarlyStoppingConfig((0, 0, 0), 0, 0, 0, is_adaptive=False)  # initial runs only
MIN_MARGIN_FRACTION = 0.8  # a positive margin that stalls below this fraction of κ will not reach κ
# A distance below these is one pixel or one quantisation step, which no restart can improve on.
# Each lies between that minimum and the next possible distance: 2 pixels, √2 steps, or 2 steps.
MIN_DISTANCE_THRESHOLDS = {
    "l0": 1.5,
    "l2": 1.2 * QUANTIZATION_STEP,
    "linf": 1.2 * QUANTIZATION_STEP,
}


class Polishing:
    """Runs of small steps that follow the restarts, where an L2 descent has not converged."""

    IS_ENABLED = BySize(False, False, True)  # smaller inputs get longer runs, and the box bends δ
    MIN_COSINE = 0.5  # between δ and −g: above it, a further run gained a few percent
    RUN = RunConfig(30, warm_start=True, schedule_fraction=0.3)
    GAIN_RATIO = 0.9  # of the distance: a run that gains less is the last
    MAX_RUN_COUNT = 4


class Decision:
    """When `robustness` at a known ε counts an image as robust without finishing its search.

    After k steps its distance must exceed ε by a relative gap of (UNIT_GAP_STEPS / k)². On robust
    networks, that bounded what the full search went on to gain.
    """

    # For images with fewer than two signs of nonlinearity, and for the others.
    UNIT_GAP_STEPS: Final = {"linf": (100, 100), "l2": (100, 330), "l0": (200, 600)}
    MIN_GAP = 0.08  # refinement, which is skipped beyond it, gains up to 5%


class Refinement:
    """Rounds of Square and descent, which `robustness` adds after the restarts."""

    IS_AFFORDABLE = BySize(True, True, False)  # before Square has shown any gain
    QUERY_COUNT = 300  # from 150 to 1,000 do about equally well for the same total
    SHRINK_FACTOR = 0.998  # the gains are a few tenths of a percent each, on a steep curve
    DESCENT = RunConfig(30, warm_start=True, schedule_fraction=0.5)
    MIN_RELATIVE_IMPROVEMENT = 0.001
    MAX_STALLED_ROUND_COUNT = 3
    MAX_ROUND_COUNT = 10


class NonlinearityThresholds:
    """Each threshold that an image fails is one sign of a loss with many local minima."""

    # ‖g‖₁ / (‖g‖₂·√D) is 0.8 for Gaussian noise, and 0.4 to 0.7 on undefended models.
    UNIFORM_L1_L2_RATIO = 0.55
    SPARSE_L1_L2_RATIO = 0.3  # below this, a few pixels hold all of g and mask the others
    # The fraction of δ's effect on the margin that the gradient at x predicts: usually over 0.2.
    MIN_FIRST_ORDER_RATIO = 0.1
    LARGE_GAIN_RATIO = 0.85  # of the best distance: a restart below it counts as all signs


class L2:
    # η: large steps find a good region, and small ones its nearest point.
    DELTA_DECAY = Cosine(0.75, 0.02)
    SOFTMAX_TEMPERATURE = Geometric(0.3, 0.03)  # early on, every close class contributes to g
    OVERSHOOT = Geometric(5e-3, 2e-4)  # relative to δ, so that a step ends past the boundary
    GRADIENT_EMA_WEIGHT = 0.75  # a longer average lags behind a curved boundary
    INITIAL_STEP_SIZE = 0.1  # at which the loss of step length to clipping is first measured
    MIN_STEP_SIZE_RATIO = 0.3  # to the previous step: the decay alone would lose the success
    MIN_STEP_SIZE = 1e-5  # the next step divides by it
    MAX_STEP_SIZE_PER_VALUE = 0.3  # root mean square: a vanishing gradient implies an infinite step
    CLIPPING_EPSILON = 1e-3  # keeps the step finite if the box clips all of it
    # Sign-gradient steps, for images on which the model is far from linear.
    SIGN_PHASE_FRACTION = 0.3  # the initial part of a run in which an image can switch to them
    SIGN_MIN_FAILURE_COUNT = 2  # consecutive failures, which a nearly linear model does not have
    SIGN_GRADIENT_EMA_WEIGHT = 0.45  # such a gradient is noisy, so it is averaged for longer
    SIGN_DAMPING = 0.1  # keeps values with a near-zero gradient from moving
    DECAY_REDUCTION_PER_FAILURE = 0.1  # lets δ grow until such an image succeeds


class Linf:
    STEP_SIZE = Cosine(1.3, 0.05)  # in units of τ: at first a value can cross most of the box
    SOFTMAX_TEMPERATURE = Geometric(0.2, 0.01)  # as for L2
    TAU_RATE = Geometric(0.6, 0.9)  # the first-order estimate of τ improves as the steps shrink
    GRADIENT_EMA_WEIGHT, SQUARE_EMA_WEIGHT = 0.7, 0.45  # short averages, since τ keeps changing
    # Nearly the sign: certified training leaves most values a tiny gradient, and these add up.
    DAMPING = 1e-6
    MIN_TAU_INCREASE = QUANTIZATION_STEP / 4  # until the first success, or τ stalls below a level
    MAX_TAU_INCREASE = 0.1  # per step: a vanishing gradient implies an infinite increase
    MIN_TAU_RATIO = 0.5  # to the previous τ: the first-order estimate holds only nearby
    MIN_TAU = QUANTIZATION_STEP / 4  # rounds up to one level, and keeps δ/τ finite
    MIN_IMPROVEMENT = 1.01 * QUANTIZATION_STEP  # over one level, so that τ rounds up below the best
    # For real-valued images, these replace the three constants above that count in levels.
    REAL_MIN_TAU = 1e-7
    REAL_MIN_GROWTH = 0.05  # relative to τ
    REAL_MIN_IMPROVEMENT = 0.001  # relative to the best distance


class Elimination:
    STEPS_PER_ROUND = 4  # a warm start needs few
    # Constant, since a round only tests whether its pixels suffice.
    DELTA_DECAY = SOFTMAX_TEMPERATURE = OVERSHOOT = 0.1
    FREEZE_BACKOFF = 0.5  # multiplies the freeze fraction after a failed round, as in bisection


class L0Config(NamedTuple):
    """The settings of the L0 attack that depend on the input size."""

    initial_freeze_fraction: float  # of the allowed pixels, per round of elimination
    step_size: Cosine
    softmax_temperature: Geometric
    budget_decay: Geometric  # the fraction of the pixel budget that a success removes
    magnitude_bonus: Cosine  # for a pixel with a large |δ|, whose gradient may have saturated
    saliency_ema_weight: Geometric
    gradient_ema_weight: float
    damping: float
    lookahead: float  # a pixel is scored as if it had moved this much further towards 0 or 1
    inactive_decay: float = 0  # the fraction of its proposed δ that an unselected pixel loses
    step_scaling_threshold: float = math.inf  # steps shrink for a budget above this × √pixels
    max_budget_growth: float = math.inf  # a factor, per step


class TopK:
    """The settings of the top-k support update that are the same at every input size."""

    SQUARE_EMA_WEIGHT = 0.1  # a long average, so that a useful pixel keeps its step size
    PROPOSAL_DECAY = 0.08  # per unit of step size, so that outdated proposals fade
    SURPLUS_FRACTION = 0.7  # a success drops this part of the pixels that a linear model could
    MIN_BUDGET_RATIO = 0.5  # to the previous budget: that linear estimate holds only nearby
    INITIAL_BUDGET_FACTOR = 1.5  # × the best pixel count, so that a restart can succeed
    MAX_INITIAL_BUDGET_FACTOR = 2  # × √pixels: an initial budget that is rarely too small
    # After a failure, relative to `budget_decay`. Below 1, so most steps try for a new best.
    REGROWTH_RATIO = 0.45
    INITIAL_GROWTH = 1.15  # the budget's factor per step, until the first success
    RECORD_INTERVAL = 10  # steps between rounds in the trace, each of which costs a gradient


# The few pixels of a small input saturate at 0 or 1, so use a large `step_size`.
L0_SMALL_INPUT = L0Config(
    initial_freeze_fraction=0.65,
    step_size=Cosine(0.8, 0.22),
    softmax_temperature=Geometric(0.25, 0.025),
    budget_decay=Geometric(0.1, 0.033),
    magnitude_bonus=Cosine(25, 3),
    saliency_ema_weight=Geometric(0.34, 0.045),
    gradient_ema_weight=0.28,
    damping=0.3,
    lookahead=0.18,
)
# Where hundreds of pixels interact, a large step in one invalidates the gradients of the others,
# and a larger budget only adds noise.
L0_LARGE_INPUT = L0Config(
    initial_freeze_fraction=0.75,
    step_size=Cosine(0.15, 0.13),
    softmax_temperature=Geometric(0.6, 0.06),
    budget_decay=Geometric(0.11, 0.1),
    magnitude_bonus=Cosine(1.6, 1.6),
    saliency_ema_weight=Geometric(0.14, 0.04),
    gradient_ema_weight=0.4,
    damping=0.5,
    lookahead=0.3,
    inactive_decay=0.5,
    step_scaling_threshold=0.5,
    max_budget_growth=1.07,
)
# Later runs on a medium input have few pixels, which must move further on a robust model.
L0_MEDIUM_INPUT_RESTART = L0_LARGE_INPUT._replace(step_size=Cosine(0.3, 0.15), inactive_decay=0.1)

L0_WITH_ELIMINATION = BySize(L0_SMALL_INPUT, L0_LARGE_INPUT, L0_LARGE_INPUT)
L0_WITHOUT_ELIMINATION = BySize(L0_SMALL_INPUT, L0_MEDIUM_INPUT_RESTART, L0_LARGE_INPUT)
