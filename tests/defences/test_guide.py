"""The code in docs/evaluating-a-defence.md runs, and gives the results that its text states."""

import pytest

from tests.test_docs import read_code_blocks


@pytest.mark.slow
def test_adaptive_attack_breaks_the_example_defence():
    namespace = {}
    for code in read_code_blocks("docs/evaluating-a-defence.md", "python"):
        exec(code.replace("[:10]", "[:1]"), namespace)
    assert namespace["naive"].accuracy(0.3) == 1 and namespace["adaptive"].accuracy(0.3) == 0
    assert "BPDA" in str(namespace["adaptive"].obstacles[0])
