"""The interface through which solvers query a model: N×D images in, logits and gradients out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cw_core.engine.cuda_graphs import GraphCache, retry_on_out_of_memory
from cw_core.engine.device import lock_device
from cw_core.engine.model.outputs import compute_logit_scale
from cw_core.engine.model.random_state import Classifier
from cw_core.engine.problem import Problem

# Maps N×C×H×W images to the model's own logits, and to differentiable logits that approximate them.
type Proxy = Callable[[Tensor], tuple[Tensor, Tensor]]
MAX_REFLECTED_MARGIN = 0.1  # relative to the standard deviation of the logits


class ForwardPass(NamedTuple):
    """One forward pass, with its autograd graph."""

    input: Tensor  # N×D, a leaf
    output: Tensor  # N×classes: the logits, attached to `input`
    logits: Tensor  # `output`, detached

    def compute_gradient(self, values: Tensor, retain_graph: bool = False) -> Tensor:
        """Return the N×D gradient of `values.sum()`, a function of `output`, with no NaN or ∞."""
        # Passing `grad_outputs` in place of a sum makes autograd import SymPy, which takes 0.5 s.
        (gradient,) = torch.autograd.grad(values.sum(), self.input, retain_graph=retain_graph)
        return gradient.nan_to_num(0, 0, 0)


@dataclass(frozen=True, eq=False)
class Network:
    """A model to optimise against, paired with the caller's model, which verifies the result.

    Attributes:
        search_model: what solvers differentiate: a copy of the model, possibly with BPDA.
        original_model: the caller's model.
        image_shape: C×H×W.
        graph_cache: None if the model cannot run as a CUDA graph.
        alternative_model: the same logits with another gradient, which solvers also try.
        get_bfloat16_model: returns a lower-precision copy, or None. It is built on first use.
        has_non_differentiable_ops: if true, the gradient is an approximation.
        is_exact: if false, a success counts only after `compute_confirmation_logits`.
        proxy: if given, solvers follow its logits in place of those of `search_model`.
        get_surrogates: returns other gradient sources, by description. They are built on first use.
        has_gradient: false if no source has a gradient.
        is_gradient_suspect: whether solvers should check the gradient from the start.
        is_gradient_misleading: whether they should try the surrogates even if that passes.
    """

    search_model: Classifier
    original_model: Classifier
    image_shape: tuple[int, ...]
    device: torch.device
    graph_cache: GraphCache | None = None
    alternative_model: Classifier | None = None
    get_bfloat16_model: Callable[[], Classifier | None] = lambda: None
    has_non_differentiable_ops: bool = False
    is_exact: bool = True
    proxy: Proxy | None = None
    get_surrogates: Callable[[], Mapping[str, tuple[Classifier, Proxy | None]]] = dict
    has_gradient: bool = True
    is_gradient_suspect: bool = False
    is_gradient_misleading: bool = False

    def __call__(self, problem: Problem, images: Tensor) -> Tensor:
        """Return the differentiable logits Z, N×classes, of N×D `images`."""
        return self._run_search_model(problem, images.view(-1, *self.image_shape))

    def _run_search_model(self, problem: Problem, images: Tensor) -> Tensor:
        if not self.proxy:
            return self.search_model(images)
        # Where the proxy disagrees with the model about success, reflect its margin to the model's
        # side. A solver then follows the proxy's gradient, but converges on the real boundary.
        real_logits, logits = self.proxy(images)
        is_success = problem.compute_margin(real_logits) >= problem.target_margin
        surplus = problem.compute_margin(logits.detach()) - problem.target_margin
        tolerance = problem.target_margin - problem.success_margin
        size = surplus.abs().minimum(MAX_REFLECTED_MARGIN * problem.logit_std) + tolerance
        shift = torch.where(is_success, (size - surplus).relu(), -(size + surplus).relu())
        is_other_class = problem.other_class_mask == 0
        return logits + (-shift if problem.is_targeted else shift) * is_other_class

    def adapt_problem(self, problem: Problem) -> Problem:
        """Return `problem` with the scale and the class ranking of the proxy, if there is one."""
        if not self.proxy:
            return problem
        with lock_device(self.device):
            logits = self.forward(problem, problem.x).logits
        return problem._replace(
            original_logits=logits,
            logit_std=compute_logit_scale(logits)[1].maximum(problem.target_margin / 100),
            original_margin=problem.compute_margin(logits),
        )

    def with_fixed_samples(self) -> Network:
        """Return a deterministic network, on which differences of the margin are meaningful."""
        return self

    def forward(self, problem: Problem, images: Tensor) -> ForwardPass:
        leaf = images.detach().requires_grad_()
        output = self(problem, leaf)
        return ForwardPass(leaf, output, output.detach())

    @retry_on_out_of_memory
    def compute_logits_and_gradient(
        self, problem: Problem, images: Tensor, softmax_temperature: Tensor | float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """Return Z (N×classes) and g = ∇f (N×D) for f = −margin. g is 0 outside `problem.mask`.

        Args:
            images: N×D.
            softmax_temperature: see `Problem.compute_logit_gradient`.
        """
        with lock_device(self.device):
            forward = self.forward(problem, images)
            logit_gradient = problem.compute_logit_gradient(forward.logits, softmax_temperature)
            g = forward.compute_gradient(logit_gradient * forward.output)
        return forward.logits, g if problem.mask is None else g * problem.mask

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the search model's logits for `images`, without a gradient."""
        return self._run_inference(self.search_model, images)

    def predict_logits(self, images: Tensor) -> Tensor:
        """Return the logits of the caller's model for `images`, without a gradient."""
        return self._run_inference(self.original_model, images)

    def compute_confirmation_logits(self, problem: Problem, images: Tensor) -> Tensor:
        """Return the logits by which the search accepts `images` as candidates."""
        return self.compute_logits(images)

    def verify_on_original_model(self, problem: Problem, images: Tensor) -> Tensor:
        """Return the logits that decide whether the final `images` are successes."""
        return self.predict_logits(images)

    def _run_inference(self, classifier: Classifier, images: Tensor) -> Tensor:
        with lock_device(self.device), torch.no_grad():
            return classifier(images.reshape(-1, *self.image_shape))

    def call_function[Output](self, function: Callable[..., Output], *arguments: Any) -> Output:
        """Return `function(self, *arguments)`: eagerly on a CPU, as a cached graph on CUDA."""
        with lock_device(self.device):
            if self.graph_cache is None:
                return function(self, *arguments)
            return self.graph_cache.call_function(function, self, arguments)

    @cached_property
    def low_precision(self) -> Network:
        """This network on the bfloat16 model, if there is one; otherwise itself."""
        model = self.get_bfloat16_model()
        return replace(self, search_model=model, is_exact=False) if model else self

    @cached_property
    def surrogates(self) -> dict[str, Network]:
        """This network with each surrogate gradient, by description."""
        return {
            description: replace(
                self, search_model=search_model, proxy=proxy, graph_cache=None,
                alternative_model=None, get_bfloat16_model=lambda: None,
            )
            for description, (search_model, proxy) in self.get_surrogates().items()
        }  # fmt: skip

    @cached_property
    def alternative(self) -> Network:
        """This network on `alternative_model`, if there is one; otherwise itself."""
        model = self.alternative_model
        return replace(self, search_model=model) if model else self
