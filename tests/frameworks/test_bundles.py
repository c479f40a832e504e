import jax.numpy as jnp
import pytest

import nanguard
from tests.frameworks import test_training as frameworks
from tests.helpers import assert_blames_culprit, failure


@pytest.mark.parametrize("name", ["linen", "nnx", "equinox", "refs", "pmap"])
def test_each_frameworks_step_replays(name, tmp_path):
    build = frameworks.FRAMEWORKS[name][0]
    failure(frameworks.train, build, nanguard.watch(bundle_dir=tmp_path), range(4), {2})
    bundle = nanguard.load_bundle(next(tmp_path.iterdir()))
    assert bundle.replay() is not None
    step, state, advance, _ = build()
    examples = []
    advance(lambda *args: examples.append(args), state, jnp.ones((8, 4)))
    assert_blames_culprit(bundle.replay(step, like=examples.pop))


def test_code_that_was_not_saved_asks_for_example_arguments(tmp_path):
    failure(frameworks.train, frameworks.linen, nanguard.watch(bundle_dir=tmp_path), [0], {0})
    with pytest.raises(nanguard.NanguardError, match="--like"):
        nanguard.load_bundle(next(tmp_path.iterdir())).replay(frameworks.linen()[0])
