"""Compare our baselines with other libraries' implementations, on MNIST."""

import math
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from scipy.optimize import fmin_l_bfgs_b
from torch import Tensor, nn

from benchmarks.measurement import compute_distance_ratio, print_table
from benchmarks.peers import score_images, wrap_foolbox
from benchmarks.workloads import Workload, load_workload
from cw_core import size_policy
from cw_core.baselines import BASELINES, baseline, pgd
from cw_core.display.quantities import format_norm_value

IMAGE_COUNT, ACCURACY_IMAGE_COUNT = 10, 50
EPSILONS = {"linf": (20 / 255, 30 / 255, 40 / 255), "l2": (1.0, 1.5, 2.0)}


def search_epsilon(attack_at_epsilon: Callable[[float], Tensor], workload: Workload) -> Tensor:
    """Return each adversarial image at its smallest successful ε, or the original if none."""
    adversarial, is_pending = workload.images.clone(), torch.ones(len(workload), dtype=torch.bool)
    for level in range(1, 256):
        images = attack_at_epsilon(level / 255)
        predicts_class = workload.model(images).argmax(1) == workload.classes
        is_new_success = is_pending & (predicts_class == workload.is_targeted)
        adversarial[is_new_success] = images[is_new_success]
        is_pending &= ~is_new_success
        if not is_pending.any():
            break
    return adversarial


def run_foolbox_fgsm(workload: Workload, is_iterative: bool) -> Tensor:
    """Return the images of FGSM, or of BIM if `is_iterative`, each at its smallest ε."""

    def attack_at_epsilon(epsilon: float) -> Tensor:
        step_count, step_size = (int(510 * epsilon) + 20, 1 / 255) if is_iterative else (1, epsilon)
        run_attack = wrap_foolbox("LinfBasicIterativeAttack", abs_stepsize=step_size)
        return run_attack(workload, step_count, epsilon=epsilon)

    return search_epsilon(attack_at_epsilon, workload)


def run_advertorch(
    class_name: str, workload: Workload, use_softmax: bool = False, **kwargs: object
) -> Tensor:
    """Return the images of an AdverTorch attack, which runs on one image at a time."""
    # AdverTorch imports a function that torch has removed, for an attack that is not run here.
    with patch("torch.autograd.gradcheck.zero_gradients", create=True):
        from advertorch import attacks

    model = nn.Sequential(workload.model, nn.Softmax(1)) if use_softmax else workload.model
    attack = getattr(attacks, class_name)(model, 10, **kwargs)
    pairs = zip(workload.images, workload.classes, strict=True)

    def minimise(*args: object, iprint: int, **options: object) -> object:
        """Drop `iprint`, which AdverTorch passes and SciPy has removed."""
        return fmin_l_bfgs_b(*args, **options)

    with patch("scipy.optimize.fmin_l_bfgs_b", minimise):
        return torch.cat([attack.perturb(x[None].clone(), t[None]) for x, t in pairs]).detach()


def run_foolbox_pgd(class_name: str, workload: Workload, epsilon: float) -> Tensor:
    """Return which images withstand Foolbox's PGD, with our step size and number of starts."""
    run_attack = wrap_foolbox(class_name, rel_stepsize=pgd.RELATIVE_STEP_SIZE)
    runs = (run_attack(workload, pgd.STEP_COUNT, epsilon=epsilon) for _ in range(pgd.START_COUNT))
    return torch.stack([is_classified_correctly(workload, images) for images in runs]).all(0)


def run_autoattack_square(workload: Workload, epsilon: float) -> Tensor:
    """Return which images withstand AutoAttack's Square. It gets all our queries for each ε."""
    from pyautoattack.square import SquareAttack

    query_count = size_policy.SQUARE_QUERY_COUNT.select(workload.images.shape)
    attack = SquareAttack(workload.model, "Linf", query_count, epsilon)
    return is_classified_correctly(workload, attack.perturb(workload.images, workload.classes))


def is_classified_correctly(workload: Workload, images: Tensor) -> Tensor:
    predictions: Tensor = workload.model(images).argmax(1)
    return predictions == workload.classes


def compare_accuracies() -> None:
    """Set the robust accuracy that our distances imply beside that of a run at each ε."""
    workload = load_workload("mnist", ACCURACY_IMAGE_COUNT).make_untargeted()
    peers: list[tuple[str, str, Callable[[Workload, float], Tensor]]] = [
        ("PGD", "Foolbox", partial(run_foolbox_pgd, "LinfPGD")),
        ("PGD-L2", "Foolbox", partial(run_foolbox_pgd, "L2PGD")),
        ("Square", "AutoAttack", run_autoattack_square),
    ]
    rows = []
    for name, library, run_peer in peers:
        result = baseline(name, workload.model, workload.images)
        distances, epsilons = result.distance.nan_to_num(math.inf), EPSILONS[result.norm]
        counts = (int((distances > epsilon + 1e-6).sum()) for epsilon in epsilons)
        peer_counts = (int(run_peer(workload, epsilon).sum()) for epsilon in epsilons)
        rows.append(
            {
                "attack": name,
                "library": library,
                "ε": ", ".join(format_norm_value(epsilon, result.norm) for epsilon in epsilons),
                "robust images, ours": ", ".join(map(str, counts)),
                "robust images, its": ", ".join(map(str, peer_counts)),
            }
        )
    print_table(f"Baselines at fixed ε on {ACCURACY_IMAGE_COUNT} images", rows)


def compare_distances() -> None:
    targeted = load_workload("mnist", IMAGE_COUNT)
    untargeted = targeted.make_untargeted()
    peer_runs = [
        ("FGSM", "Foolbox", untargeted, run_foolbox_fgsm(untargeted, is_iterative=False)),
        ("BIM", "Foolbox", targeted, run_foolbox_fgsm(targeted, is_iterative=True)),
        ("DeepFool", "Foolbox", untargeted, wrap_foolbox("L2DeepFoolAttack")(untargeted, 100)),
        ("L-BFGS", "AdverTorch", targeted, run_advertorch("LBFGSAttack", targeted, targeted=True)),
        ("JSMA-Z", "AdverTorch", targeted, run_advertorch("JSMA", targeted, gamma=0.5)),
        (
            "JSMA-F",
            "AdverTorch",
            targeted,
            run_advertorch("JSMA", targeted, use_softmax=True, gamma=0.5),
        ),
    ]
    rows = []
    for name, library, workload, peer_images in peer_runs:
        peer_distances = score_images(workload, BASELINES[name].norm, peer_images)
        distances = baseline(name, workload.model, workload.images, workload.targets).distance.cpu()
        is_solved, is_peer_solved = distances.isfinite(), peer_distances.isfinite()
        is_common = is_solved & is_peer_solved
        ratio = compute_distance_ratio(distances[is_common], peer_distances[is_common])
        rows.append(
            {
                "attack": name,
                "library": library,
                "solved, ours / its": f"{int(is_solved.sum())} / {int(is_peer_solved.sum())}",
                "distance, ours ÷ its": f"{ratio:.3f}",
            }
        )
    print_table(f"Baselines on {IMAGE_COUNT} images", rows)


if __name__ == "__main__":
    compare_accuracies()
    compare_distances()
