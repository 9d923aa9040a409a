import pytest

from cw_core import attack, list_models, load_model, load_samples
from cw_core.experiments.probing import predict_logits
from cw_core.locations import PRETRAINED
from cw_core.models.accuracy import measure_accuracy
from cw_core.models.building import fetch_weights
from cw_core.models.inputs import open_samples
from cw_core.models.loading import load_teacher
from cw_core.models.recipes import RECIPES, TEMPERATURES
from cw_core.models.registry import load_card
from cw_core.report.paper_results import DISTANCES

IMAGENET_MODEL_NAMES = ["imagenet-mobilenet", "imagenet-resnet18", "imagenet-inception"]
MIN_ACCURACIES = {
    "mnist": 0.994,
    "mnist-robust": 0.97,
    "cifar10": 0.8,
    "cifar10-robust": 0.6,
    "cifar10-distilled-100": 0.78,
}


def test_every_recipe_and_imagenet_network_is_listed():
    assert set(list_models()) == {*RECIPES, *IMAGENET_MODEL_NAMES}
    assert sum(file.stat().st_size for file in PRETRAINED.rglob("*")) < 40 * 10**6


@pytest.mark.parametrize("name", RECIPES)
def test_card_matches_measured_accuracy_and_recipe(load_cached_model, name):
    card, (images, labels) = load_card(name), load_samples(name)
    accuracy = float(
        (predict_logits(load_cached_model(name), images).argmax(1) == labels).float().mean()
    )
    standard_error = (card.accuracy * (1 - card.accuracy) / len(labels)) ** 0.5
    assert len(labels) == 1000
    assert card.accuracy >= MIN_ACCURACIES.get(name, 0.99)
    assert accuracy == pytest.approx(card.accuracy, abs=3 * standard_error)
    assert not measure_accuracy(
        card, load_cached_model(name), open_samples(card)
    ).is_suspiciously_low
    assert vars(RECIPES[name]).items() <= card.training.items()


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_student_matches_teacher_and_logits_scale_with_temperature(
    load_cached_model, mnist, digits, temperature
):
    name = f"mnist-distilled-{temperature}"
    student, teacher, undistilled = (
        predict_logits(model, digits[:50])
        for model in (load_cached_model(name), load_teacher(name), mnist)
    )
    assert (
        (student / temperature).softmax(1) - (teacher / temperature).softmax(1)
    ).abs().mean() < 0.005
    assert 0.4 * temperature < student.std() / undistilled.std() < 2.5 * temperature


def load_model_or_skip(name):
    try:
        return load_model(name)
    except ValueError as error:
        if "internet connection" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.slow
def test_l0_distance_on_inception_is_within_the_papers_worst_case():
    model, photo = (
        load_model_or_skip("imagenet-inception"),
        load_samples("imagenet-inception")[0][2:],
    )
    result = attack(model, photo, int(predict_logits(model, photo).argmin()), "l0", steps=50)
    assert result.distance <= DISTANCES["imagenet-inception"]["C&W", "l0"]["worst"].distance


@pytest.mark.slow
def test_mobilenet_has_the_logits_of_timm():
    timm = pytest.importorskip("timm")
    model, card = load_model_or_skip("imagenet-mobilenet"), load_card("imagenet-mobilenet")
    reference = timm.create_model("mobilenetv3_small_100", checkpoint_path=fetch_weights(card))
    images = load_samples("imagenet-mobilenet")[0]
    assert model(images).allclose(reference.eval()(model[0](images)), atol=1e-3)


@pytest.mark.parametrize("name", IMAGENET_MODEL_NAMES)
@pytest.mark.slow
def test_imagenet_models_classify_samples_and_are_attacked_successfully(name):
    model, (images, labels) = load_model_or_skip(name), load_samples(name)
    assert (predict_logits(model, images).topk(3).indices == labels[:, None]).any(1).all()
    result = attack(model, images[:1], None, "linf", steps=6)
    assert model(result.adversarial).argmax() != model(images[:1]).argmax()


@pytest.mark.slow
def test_l2_attack_on_a_photo_converges_at_a_large_kappa():
    name = "imagenet-mobilenet"
    model, image = load_model_or_skip(name), load_samples(name)[0][1:2]
    result, unpolished = (attack(model, image, 859, kappa=20, steps=steps) for steps in (None, 44))
    assert result.distance < 0.85 * unpolished.distance
