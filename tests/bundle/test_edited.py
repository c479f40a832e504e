"""Whatever is done to a bundle's manifest, the commands say so, or work."""

import copy
import json
import random
import zipfile

import jax
import jax.numpy as jnp
import pytest

import nanguard
from nanguard import _cli
from tests.helpers import failure, sharded

pytestmark = pytest.mark.slow

GONE = object()
JUNK = [
    GONE,
    None,
    True,
    -1,
    10**30,
    1.5,
    float("nan"),
    "",
    "text",
    "\ud800",
    [],
    [[]],
    [1],
    {},
    {"a": 1},
]


def step(state, key):
    return {"w": state["w"] * 1e5 * state["w"]}, state["w"].mean()


def example():
    return {"w": jnp.ones(4)}, jax.random.key(0)


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        keys = node if isinstance(node, dict) else range(min(len(node), 2))
        for key in keys:
            yield from places(node[key], (*path, key))


def edited(manifest, path, value):
    node = manifest = copy.deepcopy(manifest)
    for key in path[:-1]:
        node = node[key]
    if value is GONE:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    return manifest


def edits_of_a_bundle(folder):
    def train(watched, state):
        while True:
            state, _ = watched(state, jax.random.key(0))

    watched = nanguard.watch(jax.jit(step), bundle_dir=folder, keep_stable=True, history=2)
    failure(train, watched, {"w": sharded(jnp.ones(4))})
    with zipfile.ZipFile(*folder.iterdir()) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    manifest = json.loads(members["manifest.json"])
    return members, manifest, [(path, x) for path in places(manifest) if path for x in JUNK]


def try_everything(members, manifest, path):
    with zipfile.ZipFile(path, "w") as bundle:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            bundle.writestr(name, data)
    fn, like = f"--fn={__name__}:step", f"--like={__name__}:example"
    for words in (["inspect"], ["report"], ["replay"], ["replay", fn], ["replay", fn, like]):
        assert _cli.main([*words, str(path)]) in (0, 1, 2)
    for part in ("inputs", "stable", "operands", "jaxpr"):
        try:
            getattr(bundle := nanguard.load_bundle(path), part)
            bundle.report._repr_html_()
        except nanguard.NanguardError:
            pass


def test_no_edit_gives_a_traceback(tmp_path, capsys):
    members, manifest, edits = edits_of_a_bundle(tmp_path)
    top = [(path, x) for path, x in edits if len(path) == 1 and x in (None, "\ud800")]
    for path, value in top + random.Random(0).sample(edits, 40):
        try_everything(members, edited(manifest, path, value), tmp_path / "edited.nanguard")
        assert "Traceback" not in capsys.readouterr().err, (path, value)
