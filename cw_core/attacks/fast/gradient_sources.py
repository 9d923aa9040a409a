"""Choosing, for each image, among the model's own gradient and its surrogates.

Where the gradient fails a check, or the evaluation must be thorough, every source gets the next
run from x. Each image then keeps at most one surrogate, and drops any source that ends clearly
further away than the best. The model's own gradient is kept if its run was only too short.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cw_core.attacks.fast.tuning import Sources
from cw_core.engine.batches import find_rows
from cw_core.engine.gradients.checks import check_local_slope
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem
from cw_core.engine.result import Obstacle
from cw_core.engine.search.loop import Search


@dataclass
class ActiveSource:
    search: Search
    is_active: Tensor  # N×1
    description: str = ""  # empty for the network's own gradients


class SourceSelector:
    """The gradient sources of the images of `search`. Its tensors are N×1."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.is_checked = torch.zeros_like(search.problem.target_margin, dtype=torch.bool)
        self.has_failed_check = self.is_checked.clone()
        self.is_undecided = self.is_checked.clone()
        networks = dict.fromkeys([search.network, search.network.alternative])
        self.sources = [ActiveSource(self._adapt_search(n), ~self.is_checked) for n in networks]
        self.is_check_skipped = bool(search.network.proxy or search.network.is_gradient_misleading)
        self.own_source_count = len(self.sources)

    def check_gradient(self, is_selected: Tensor, always_add: bool = False) -> None:
        """Check the selected images, and add the surrogates where that fails or if `always_add`."""
        is_selected = is_selected & ~self.is_checked
        if not len(rows := find_rows(is_selected)):
            return
        self.is_checked |= is_selected
        network = self.search.network
        if self.is_check_skipped:
            self.has_failed_check[rows] = True
        else:
            problem = self.search.select_rows(rows).problem
            self.has_failed_check[rows] = ~check_local_slope(network, problem)
        is_added = is_selected & (self.has_failed_check | always_add)
        if not is_added.any() or not network.surrogates:
            return
        if len(self.sources) == self.own_source_count:
            self.sources += [
                ActiveSource(self._adapt_search(surrogate), torch.zeros_like(is_added), text)
                for text, surrogate in network.surrogates.items()
            ]
        self.is_undecided |= is_added
        for source in self.sources[self.own_source_count :]:
            source.is_active = source.is_active | is_added

    def _adapt_search(self, network: Network) -> Search:
        problem = network.adapt_problem(self.search.problem)
        return replace(self.search, network=network, problem=problem)

    def drop_weak_sources(self, candidates: list[Candidate]) -> None:
        """Decide the images on which a run from x succeeded, given each source's candidates."""
        if not self.is_undecided.any():
            return
        stacked = torch.stack([candidate.distance for candidate in candidates])
        best, own_best = stacked.amin(0), stacked[: self.own_source_count].amin(0)
        is_decided = self.is_undecided & (best < math.inf)
        best_surrogate_index = self.own_source_count + stacked[self.own_source_count :].argmin(0)
        for index, (source, candidate) in enumerate(zip(self.sources, candidates, strict=True)):
            distance = candidate.distance
            is_kept = distance <= Sources.MAX_DISTANCE_RATIO * best
            if source.description:  # a gradient that passed its check must be clearly beaten
                is_kept &= best_surrogate_index == index
                is_kept &= self.has_failed_check | (distance < Sources.WIN_RATIO * own_best)
            else:
                is_kept |= ~self.has_failed_check | _is_converging(source.search.problem, candidate)
            source.is_active = source.is_active & (is_kept | ~is_decided)
        self.is_undecided &= ~is_decided

    def report_surrogates(self) -> None:
        """Add an obstacle for each surrogate that displaced the model's own gradient somewhere."""
        is_own_active = torch.stack([s.is_active for s in self.sources[: self.own_source_count]])
        is_displaced = ~is_own_active.any(0)
        cause = "The model’s gradient failed the check against real differences in its margin"
        if self.is_check_skipped:
            cause = "The model’s gradient led to larger distances than a surrogate did"
        self.search.obstacles.extend(
            Obstacle("surrogate", cause, f"the attack took a surrogate gradient from {description}")
            for source in self.sources
            if (description := source.description) and (source.is_active & is_displaced).any()
        )


def _is_converging(problem: Problem, candidate: Candidate) -> Tensor:
    """Return N×1: true where a run failed, but removed most of the margin's deficit at x."""
    deficit = problem.target_margin - candidate.margin
    max_deficit = Sources.MAX_DEFICIT_RATIO * (problem.target_margin - problem.original_margin)
    return ~candidate.is_adversarial & (deficit < max_deficit)
