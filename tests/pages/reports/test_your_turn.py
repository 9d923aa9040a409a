"""A manual attack is judged as C&W's is."""

from cw_core import attack
from cw_core.display.quantities import format_number


def test_manual_attempt_has_same_success_criterion_as_attack(open_page, mnist, digits):
    page, result = open_page("your_turn", "image=0&target=3"), attack(mnist, digits[:1], 3)
    for scale, expected_text in ((0.5, "Not yet"), (1, "which is 1 times C&W’s")):
        image = (255 * (digits[0] + scale * result.delta[0])).round() / 255
        page.app.session_state["painting"] = digits[0], image
        page.run()
        assert expected_text in page.get_text()
        assert format_number(float((image - digits[0]).norm())) in page.get_text()
    page.update_query_params(image="1")
    assert "Paint on the image" in page.get_text()
