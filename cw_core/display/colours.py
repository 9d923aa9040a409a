"""The colour palette. It is legible on light and dark themes, and is colour-blind safe."""

SOURCE, TARGET, NEUTRAL = "#2b8cd6", "#e8710a", "#8d96a0"  # NEUTRAL is for all other classes
OURS, PAPER = "#8f5fd6", "#8d96a0"  # measured values, and the paper's reference values
SUCCESS, FAILURE = "#009e73", "#d6407f"
SERIES = (OURS, "#009e73", "#d6407f", "#c99700", "#56b4e9", "#a6761d", NEUTRAL)
CURSOR = "rgba(143,95,214,0.45)"  # marks the current value of a slider
# The diverging RGB scale for δ: negative, zero, positive.
DARKER, UNCHANGED, LIGHTER = (118, 42, 131), (247, 247, 247), (27, 120, 55)


def get_class_colour(class_index: int, source_class: int, target_class: int) -> str:
    if class_index == target_class:
        return TARGET
    return SOURCE if class_index == source_class else NEUTRAL
