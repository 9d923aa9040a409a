"""Cross-entropy in two forms, which are equal mathematically but not in float32."""

from typing import Literal

import torch
from torch import Tensor

from cw_core.engine.network import ForwardPass
from cw_core.engine.problem import Problem

type OutputKind = Literal["logits", "probabilities"]


def compute_cross_entropy(logits: Tensor, class_index: Tensor, output: OutputKind) -> Tensor:
    """Return −log F of each image's class, as N×1, where F = softmax(`logits`).

    Args:
        logits: N×classes.
        class_index: N×1.
        output: "logits" uses the fused log-softmax, which never forms F. "probabilities" forms F,
            which has no gradient once it underflows to 0; the clamp only keeps the log finite.
    """
    if output == "logits":
        return -logits.log_softmax(1).gather(1, class_index)
    probability = logits.softmax(1).gather(1, class_index)
    return -probability.clamp(min=torch.finfo(torch.float32).tiny).log()


def compute_loss_gradient(problem: Problem, forward: ForwardPass, output: OutputKind) -> Tensor:
    """Return N×D: the gradient of the loss that FGSM, BIM and PGD minimise, up to a factor > 0.

    The loss is the target's cross-entropy or, if untargeted, minus that of the class to leave.
    """
    if problem.is_targeted:
        loss = compute_cross_entropy(forward.output, problem.class_index, output)
    elif output == "probabilities":
        loss = -compute_cross_entropy(forward.output, problem.class_index, output)
    else:
        # The log-odds of Fₜ have the gradient of log Fₜ, without a factor 1 − Fₜ that rounds to 0.
        other_logits = forward.output + problem.other_class_mask
        other_logsumexp = other_logits.logsumexp(1, keepdim=True)
        loss = problem.gather_class_logit(forward.output) - other_logsumexp
    return forward.compute_gradient(loss)
