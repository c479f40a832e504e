from pathlib import Path

import pytest

from tests.cases import score
from tests.helpers import marked_by_imports

pytestmark = pytest.mark.slow

CASES = sorted(set(Path(score.__file__).parent.glob("*.py")) - {Path(score.__file__)})


@pytest.mark.parametrize("path", [*map(marked_by_imports, CASES)], ids=lambda path: path.stem)
def test_quiet_when_healthy_and_right_when_not(path):
    assert score.judge(score.load(path), score.run_nanguard) == (None, None)
