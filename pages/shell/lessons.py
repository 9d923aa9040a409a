"""The questions below each page. `tests/pages/test_lessons.py` checks every answer."""

from typing import NamedTuple
from urllib.parse import parse_qsl


class Lesson(NamedTuple):
    question: str
    query: str  # the query string that demonstrates the answer
    answer: str  # shown only while the page has exactly those query parameters

    @property
    def query_params(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))


LESSONS = {
    "attack": (
        Lesson(
            "How many of its 784 pixels must change to turn this 7 into a 3?",
            "model=mnist&image=0&target=3&norm=l0",
            "Fewer than 20, and most of them change a lot.",
        ),
        Lesson(
            "Can you see the perturbation that turns a cat into a truck?",
            "model=cifar10&image=0&target=9",
            "Hardly: on average, a value changes by less than 3/255.",
        ),
        Lesson(
            "What happens if c, the weight of the objective f, is very small?",
            "model=mnist&image=0&target=3&c=0.01",
            "The attack fails, because the distance term outweighs c·f.",
        ),
    ),
    "your_turn": (
        Lesson(
            "How few pixels do you need to make this 7 a 3?",
            "model=mnist&image=0&target=3&norm=l0",
            "C&W needs fewer than 20. Each click changes one pixel.",
        ),
        Lesson(
            "Does the gradient point where you would paint?",
            "model=mnist&image=0&target=3&peek=gradient",
            "Partly. Much of it lies on the background, and it moves as you paint.",
        ),
    ),
    "logit_path": (
        Lesson(
            "Does the target’s logit rise steadily, or all at once?",
            "model=cifar10&image=0&target=9",
            "It rises steadily, with r above 0.9. Half-way, its probability is still below 5%.",
        ),
        Lesson(
            "With κ = 20, does the prediction still change only at x′?",
            "model=mnist&image=0&target=3&kappa=20",
            "No: it changes before α = 0.8, and the rest of δ increases the margin.",
        ),
    ),
    "every_target": (
        Lesson(
            "Can an all-black image be made into every digit?",
            "model=mnist&image=black",
            "Yes, into all of them. Look for a digit in any of the images.",
        ),
        Lesson(
            "How much harder is the hardest target than the easiest?",
            "model=mnist&images=10",
            "It needs more than 1.5 times the distance, and still always succeeds.",
        ),
    ),
    "inside_network": (
        Lesson(
            "Would random noise as large as δ change the logits as much?",
            "model=cifar10&image=0&target=9",
            "No: δ changes them over ten times as much. The noise does not change the prediction.",
        ),
        Lesson(
            "Half-way to x′ under L∞, which network’s logits have changed more?",
            "model=mnist&image=0&target=3&norm=linf&alpha=0.5",
            "Those of mnist, although its δ is smaller than the one against mnist-robust.",
        ),
    ),
    "c_and_kappa": (
        Lesson(
            "Is a larger c always better?",
            "model=mnist&image=0&target=3&view=c",
            "No. A small c fails, and the largest ends further from x than the best one.",
        ),
        Lesson(
            "Why does a small c fail?",
            "model=mnist&image=0&target=3&view=why&c=0.01",
            "The loss is lowest close to x. Drag c up, and the minimum crosses the boundary.",
        ),
        Lesson(
            "What does a larger margin cost?",
            "model=mnist&image=0&target=3&view=kappa",
            "It costs distance, which rises with every step in κ.",
        ),
    ),
    "l0_elimination": (
        Lesson(
            "The paper never unfreezes a pixel. Does that cost anything?",
            "model=mnist&image=1&target=7&view=attack",
            "Yes: our solver swaps pixels back in, and ends with fewer than elimination reached.",
        ),
        Lesson(
            "How many of a photo’s 1,024 pixels must change to turn a cat into a dog?",
            "model=cifar10&image=0&target=5&view=attack",
            "At most five must change.",
        ),
    ),
    "design_choices": (
        Lesson(
            "At x, how much weaker is the gradient of f2, "
            "on probabilities, than that of f6, on logits?",
            "model=mnist&image=0&target=3",
            "More than a thousand times, though the two are alike near x′: "
            "no one c suits f2 at both ends.",
        ),
        Lesson(
            "What happens to those gradients on a distilled network?",
            "model=mnist-distilled-100&image=0&target=3",
            "There the gradients of f2, f3 and f4 are exactly 0 at x, and missing from the chart.",
        ),
    ),
    "compare_attacks": (
        Lesson(
            "Does JSMA need more pixels than C&W?",
            "model=mnist&image=0&target=3&norm=l0",
            "Yes, in both of its forms.",
        ),
        Lesson(
            "Is one gradient step enough to reach a chosen class?",
            "model=mnist&norm=linf&images=10",
            "Often not: FGSM fails on some images, where BIM and C&W fail on none.",
        ),
        Lesson(
            "Does the robust accuracy of a network depend on which attack measures it?",
            "model=mnist&norm=linf&view=accuracy&eps=38/255",
            "Yes: at ε = 38/255, FGSM reports a higher accuracy than C&W does.",
        ),
    ),
    "distillation": (
        Lesson(
            "After distillation at T = 100, "
            "how much probability is left for the nine wrong digits?",
            "model=mnist&image=0&target=3&training=100&softmax=1",
            "Exactly 0 in float32, and the gradient through softmax is exactly 0 too.",
        ),
        Lesson(
            "Can an attacker restore that gradient?",
            "model=mnist&image=0&target=3&training=100&softmax=100",
            "Yes: divide the logits by 100 again. The gradient was only masked.",
        ),
        Lesson(
            "Does any kind of training make the attack need a larger distance?",
            "model=mnist&target=none&norm=linf&view=robust&images=10",
            "Adversarial training does: over twice the standard "
            "network’s distance. Distillation does not.",
        ),
    ),
    "defences": (
        Lesson(
            "Quantisation to 3 bits stops the naive attack. Is the network robust?",
            "model=mnist&image=0&target=3&norm=linf&defence=bits:3&view=naive",
            "No: this is gradient masking. Go on to step 3, or see the curves below.",
        ),
        Lesson(
            "Does rounding every pixel to black or white ever really help?",
            "model=mnist&image=0&target=3&norm=linf&defence=bits:1&view=adapt",
            "Yes, on digits under L∞: most stay correct at ε = 76.5/255 (0.3). Now choose L2.",
        ),
    ),
    "transfer": (
        Lesson(
            "Two networks share no training image. Does an attack on one transfer to the other?",
            "model=mnist-half-a&victim=mnist-half-b&images=10",
            "Seldom at κ = 0, and mostly at a high κ. Noise of the same L2 norm "
            "seldom gives the target, though it may change the prediction.",
        ),
        Lesson(
            "Does distillation stop an attack made on another network?",
            "model=mnist-half-a&victim=mnist-half-b-distilled-100&images=10",
            "No: at a high κ most attacks transfer.",
        ),
    ),
    "adversarial_training": (
        Lesson(
            "How much larger must δ be against a network that was trained on adversarial examples?",
            "model=mnist&image=0&target=3&norm=linf",
            "About twice as large here, under the norm that it was trained for.",
        ),
        Lesson(
            "mnist-robust was trained against L∞ attacks. Does it resist an L2 attack too?",
            "model=mnist&image=0&target=3&norm=l2",
            "Not on this image: it needs about the same distance as mnist does.",
        ),
        Lesson(
            "What does adversarial training cost on photos?",
            "model=cifar10&image=3&target=2",
            "It costs more than five percentage points of clean accuracy on CIFAR-10.",
        ),
    ),
}
