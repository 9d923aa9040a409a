"""The Logit path page, checked against the model."""

import re

import torch

from cw_core import attack, load_samples


def test_logit_path_states_alpha_of_each_prediction_change(open_page, mnist):
    text = open_page("logit_path", "image=4&target=3&kappa=5").get_text()
    x = load_samples("mnist")[0][4:5]
    delta = attack(mnist, x, 3, kappa=5).delta
    crossings = re.findall(r"“(\d)” at α = ([\d.]*\d)", text)
    assert crossings[-1][0] == "3"
    for class_name, alpha in crossings:
        images = torch.cat([x + (float(alpha) + offset) * delta for offset in (-0.002, 0.001)])
        prediction_before, prediction_after = mnist(images).argmax(1).tolist()
        assert prediction_before != prediction_after == int(class_name)


def test_sharply_bent_logit_path_is_not_called_steady(open_page):
    assert "rises unevenly" in open_page("logit_path", "image=0&target=3").get_text()
