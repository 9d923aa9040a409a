"""Definitions of the field's terms. `tooltips.js` attaches them to the text of every page."""

import json

# By regular expression, which both Python and JavaScript must accept, with no capturing group.
# Where several match at one position, the first applies.
DEFINITIONS = {
    "‖δ‖₂|L2": "The L2 norm is the Euclidean length of δ, with pixel values from 0 to 1.",
    "‖δ‖₀|L0": "The L0 norm counts the pixels that changed, by however much.",
    "‖δ‖∞|L∞": "The L∞ norm is the largest change to any value. 255/255 is black to white.",
    "x′|[Aa]dversarial (?:example|image)s?": (
        "An adversarial example x′ = x + δ is an image that was changed to be misclassified."
    ),
    "δ|[Pp]erturbations?": "The perturbation δ = x′ − x is what the attack adds to the image x.",
    "[Ll]ogits?": (
        "A logit is the network’s raw score for a class. The class with the largest logit is "
        "the prediction."
    ),
    "[Ss]oftmax": "Softmax turns logits into probabilities, which are positive and sum to 1.",
    "[Mm]argins?": (
        "The margin is the logit of the new class minus that of its strongest competitor. "
        "It is positive once the prediction has changed."
    ),
    "κ": (
        "κ (kappa) is the margin that the attack must reach. A larger κ gives a more confident "
        "prediction, and needs a larger perturbation."
    ),
    "c": (
        "The attack minimises distance + c · f. A small c keeps x′ near x and may fail. A large c "
        "succeeds with more change than it needs. With “auto”, the solver finds c."
    ),
    "f[1-7]?": "The objective f falls as the logit of the target catches up with the others.",
    "τ": "τ (tau) is the bound on each value’s change, which the L∞ attack lowers step by step.",
    "ε": "ε (epsilon) is the attacker’s budget: the largest distance that is allowed.",
    "α": "α (alpha) is the fraction of δ that is added: 0 gives x, and 1 gives x′.",
    "T|[Tt]emperatures?": (
        "The temperature T divides the logits before softmax. A high T evens out the probabilities."
    ),
    "[Gg]radient masking": (
        "Gradient masking makes a network’s gradient useless to an attack, although the "
        "adversarial examples are still there."
    ),
    "[Gg]radients?": (
        "The gradient says how much a small change to each input value would change the output."
    ),
    "BPDA": (
        "Backward pass differentiable approximation runs a defence as it is, but differentiates "
        "a smooth substitute for it."
    ),
    "EOT": "Expectation over transformation averages the gradient over a defence’s randomness.",
    "[Aa]daptive attacks?": "An adaptive attack is designed with full knowledge of the defence.",
    "[Uu]ntargeted": "An untargeted attack accepts any wrong class. A targeted one names a class.",
    "[Rr]obust accuracy": (
        "Robust accuracy is the fraction of images that stay correctly classified under every "
        "perturbation found within the budget ε."
    ),
    "[Cc]lean accuracy": "Clean accuracy is the accuracy on images that were not attacked.",
    "[Aa]dversarial(?:ly trained| training)": (
        "Adversarial training attacks each batch during training, and learns from the results."
    ),
    "[Dd]istil(?:lation|led)": (
        "Defensive distillation trains a student network on a teacher’s probabilities at a high "
        "temperature, and then runs the student at T = 1."
    ),
    "[Ss]oft labels?": "A soft label is a probability for each class, in place of one true class.",
    "[Dd]ecision boundary": "The decision boundary is where the prediction changes class.",
    "[Aa]ctivations?": "The activations of a layer are its outputs for one input image.",
    "[Ff]eature maps?": "A feature map is one channel of a layer’s activations, drawn as an image.",
    "[Ii]terates?": "An iterate is the image after some number of optimisation steps.",
    "[Mm]ask": "A mask is the set of pixels that the attack is allowed to change.",
    "Gain": "The gain multiplies δ for display only, as it is often too faint to see.",
    "C&W": (
        "Carlini and Wagner’s attacks (2017) find a small perturbation by gradient descent on its "
        "size plus a function of the logits."
    ),
    "BIM|[Ii]terative FGSM": (
        "The basic iterative method takes many small FGSM steps. The paper calls it iterative "
        "gradient sign."
    ),
    "FGSM": "The fast gradient sign method takes one step along the sign of the gradient.",
    "Square": "The Square attack tries random square patches, and needs no gradient.",
    "PGD(?:-L2)?": "Projected gradient descent takes small steps from a random start within ε.",
    "JSMA(?:-[ZF])?": (
        "The Jacobian-based saliency map attack saturates the most useful pair of pixels in each "
        "step, judged by logits (Z) or by probabilities (F)."
    ),
    "DeepFool": "DeepFool steps to the nearest boundary of a linear approximation of the network.",
    "L-BFGS": "The L-BFGS attack minimises distance plus cross-entropy with that optimiser.",
}
# Quoted text is a class name or a user's value, and never a term.
TERM_PATTERN = r"“[^”]*”|(?<![\w′’=/-])(?:{})(?![\w′-])".format(
    "|".join(f"({pattern})" for pattern in DEFINITIONS)
)


def build_glossary_script() -> str:
    """Return JavaScript that defines `GLOSSARY`. Group n of its pattern has definition n − 1."""
    glossary = json.dumps({"pattern": TERM_PATTERN, "definitions": list(DEFINITIONS.values())})
    # Streamlit's HTML sanitiser drops a script that contains anything like a tag.
    return "window.GLOSSARY = {};\n".format(glossary.replace("<", r"\u003c"))
