"""The registry of pages, in navigation order."""

from typing import NamedTuple

from cw_core.engine.problem import Norm

ALL_CONTROLS = ("target", "norm", "kappa", "c", "solver", "region")


class Page(NamedTuple):
    name: str
    group: str  # the header menu that lists it
    label: str  # its name in that menu
    question: str  # its title
    enabled_controls: tuple[str, ...]  # in the sidebar; model and image are always enabled
    default_norm: Norm = "l2"  # used if the norm control is hidden

    @property
    def file(self) -> str:
        return "app.py" if self.name == "attack" else f"pages/{self.name}.py"


BASICS_GROUP = "1 · See an attack"
INTERNALS_GROUP = "2 · How it works"
EVALUATION_GROUP = "3 · Judge a defence"

PAGE_REGISTRY = (
    Page(
        "attack",
        BASICS_GROUP,
        "Attack",
        "How little does it take to fool a network?",
        ALL_CONTROLS,
    ),
    Page(
        "your_turn",
        BASICS_GROUP,
        "Your turn",
        "Can you fool the network by hand?",
        ("target", "norm"),
    ),
    Page(
        "logit_path",
        BASICS_GROUP,
        "Logit path",
        "What happens on the way from x to x′?",
        ALL_CONTROLS,
    ),
    Page(
        "every_target",
        BASICS_GROUP,
        "Every target",
        "Can any image become any class?",
        ("norm", "kappa"),
    ),
    Page(
        "inside_network",
        INTERNALS_GROUP,
        "Inside the network",
        "Why does so small a change work?",
        ("target", "norm", "kappa", "region"),
    ),
    Page(
        "c_and_kappa",
        INTERNALS_GROUP,
        "c and κ",
        "How do c and κ change the result?",
        ("target", "norm", "kappa", "c"),
    ),
    Page(
        "l0_elimination",
        INTERNALS_GROUP,
        "L0 elimination",
        "Which pixels does the attack really need?",
        ("target", "kappa", "c", "solver", "region"),
        "l0",
    ),
    Page(
        "design_choices",
        INTERNALS_GROUP,
        "Design choices",
        "Why is the attack built this way?",
        ("target",),
    ),
    Page(
        "compare_attacks",
        EVALUATION_GROUP,
        "Compare attacks",
        "Which attack is the strongest?",
        ("target", "norm", "kappa"),
    ),
    Page(
        "distillation",
        EVALUATION_GROUP,
        "Distillation",
        "Does distillation defend a network?",
        ("target", "norm"),
    ),
    Page(
        "defences",
        EVALUATION_GROUP,
        "Defences",
        "Does preprocessing the input stop an attack?",
        ("target", "norm", "kappa"),
    ),
    Page(
        "transfer",
        EVALUATION_GROUP,
        "Transfer",
        "Does an attack transfer to another network?",
        ("target",),
    ),
    Page(
        "adversarial_training",
        EVALUATION_GROUP,
        "Adversarial training",
        "What does real robustness look like?",
        ("target", "norm", "kappa"),
    ),
)
PAGES_BY_NAME = {page.name: page for page in PAGE_REGISTRY}
