import json
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AxisType

import nanguard
from tests.helpers import assert_blames_culprit, failure, mesh, script, sharded

pytestmark = pytest.mark.slow

X = np.ones((8, 4), np.float32)
X[5, 1] = -1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit_reports_the_bad_shard(kind):
    def step(x, w):
        hidden = jnp.log(x)  # culprit
        return hidden @ w, hidden.mean()

    with jax.set_mesh(mesh(kind)):
        report = failure(nanguard.watch(jax.jit(step)), sharded(X, kind), jnp.eye(4)).report
    assert_blames_culprit(report, index=(5, 1))
    for array in (report.arrays[0], report.origin.result):
        assert [(s.device, s.index) for s in array.bad_shards] == [("cpu:2", "[4:6, :]")]
        assert "data" in array.residency


def test_a_rollback_is_diagnosed_if_a_donated_key_is_on_several_devices(events):
    def step(state, x):
        key, own = jax.random.split(state["key"])
        w = state["w"] + jnp.log(x) * jax.random.normal(own)
        return {"w": w, "key": key}, w.sum()

    everywhere = jax.NamedSharding(mesh(AxisType.Auto), jax.P())
    state = jax.device_put({"w": jnp.ones(8), "key": jax.random.key(0)}, everywhere)
    watched = nanguard.watch(jax.jit(step, donate_argnums=0), on_error="rollback")
    for x in (1.0, 1.0, 1.0, -1.0):
        state, _ = watched(state, x)
    assert events[-1]["origin"]["primitive"] == "log"


COLLECTIVES = {
    "psum": lambda x: x + jax.lax.psum(x, "data"),
    "all_gather": lambda x: jax.lax.all_gather(x, "data").sum(0),
    "ppermute": lambda x: jax.lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)]),
    "psum_scatter": lambda x: jax.lax.psum_scatter(x, "data", scatter_dimension=1, tiled=True),
    "all_to_all": lambda x: jax.lax.all_to_all(x, "data", 1, 0, tiled=True),
}


def without_the_guilty_device(f):
    """Then the bad value is returned only if it crossed to another device."""
    return lambda x: f(x).reshape(4, -1)[np.array([0, 1, 3])]


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
@pytest.mark.parametrize(
    "transform", [without_the_guilty_device, lambda f: jax.grad(lambda x: (f(x) ** 2).sum())]
)
def test_shard_map_with_collectives(collective, transform):
    @jax.shard_map(mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    def step(x):
        x = jnp.sqrt(x)  # culprit
        return collective(x)

    report = failure(nanguard.watch(jax.jit(transform(step))), sharded(X)).report
    assert_blames_culprit(report, index=(2, 1, 1))  # the device, then the index in its shard


def test_an_unreduced_result():
    def step(x):
        partial = jax.P(unreduced={"data"})
        return jnp.einsum("bi,bj->ij", x, x, out_sharding=partial), jnp.log(x)  # culprit

    with jax.set_mesh(mesh(AxisType.Explicit)):
        watched = nanguard.watch(jax.jit(step))
        assert watched(sharded(X * X, AxisType.Explicit))[1].sum() == 0
        assert_blames_culprit(failure(watched, sharded(X, AxisType.Explicit)).report)


@pytest.mark.parametrize("at", [(), "ops", "op:pallas_call"])
def test_a_pallas_kernel_gives_its_line_and_grid_index(at):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.log(x_ref[...])  # culprit

    block = pl.BlockSpec((3, 2), lambda i, j: (i, j))  # the last blocks are padded
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    call = pl.pallas_call(
        kernel, shape, grid=(3, 2), in_specs=[block], out_specs=block, interpret=True
    )
    step = nanguard.watch(jax.jit(call), at=at)
    step(X * X)
    assert_blames_culprit(failure(step, X).report, grid_index=(1, 0))


WORKER = """
import json, sys, jax, jax.numpy as jnp, numpy as np, nanguard

address, process, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
options = json.loads(sys.argv[4])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

def place(values, *spec):
    return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P(*spec)), values)

def update(w, x):
    return w - 0.1 * jax.grad(lambda w: jnp.mean((jnp.log(x) @ w) ** 2))(w)

step = nanguard.watch(jax.jit(update, donate_argnums=0), bundle_dir=folder, **options)
w = place(np.ones(3, np.float32))
for number in range(9):
    x = np.full((2, 3), -1 if (number, process) == (5, 1) else 2, np.float32)
    try:
        w = step(w, place(x, "data"))
    except nanguard.NumericalInstabilityException as error:
        print(json.dumps(error.report.to_dict()))
        break
"""


def in_two_processes(source, tmp_path, options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, script(tmp_path, source), address]
    workers = [
        subprocess.Popen(
            [*command, process, tmp_path / "bundles", json.dumps(options)], stdout=subprocess.PIPE
        )
        for process in "01"
    ]
    try:
        return [json.loads(w.communicate(timeout=120)[0].splitlines()[-1]) for w in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize(
    "options", [{}, {"lag": 2}, {"on_error": "skip", "lag": 1, "max_skips": 0}]
)
def test_two_processes_raise_at_the_same_step_with_the_same_origin(tmp_path, options):
    first, second = in_two_processes(WORKER, tmp_path, options)
    assert first["step"] == second["step"] == 5
    assert first["origin"] == second["origin"]
    assert (first["origin"]["primitive"], first["origin"]["index"]) == ("log", [2, 0])
    assert [report["environment"]["process_index"] for report in (first, second)] == [0, 1]
    bundles = [nanguard.load_bundle(path) for path in (tmp_path / "bundles").iterdir()]
    assert [bundle.inputs[0][1][:, 0].tolist() for bundle in bundles] == [[2, 2, -1, -1]] * 2
    assert bundles[0].replay() is not None


ROLLING_BACK = (
    WORKER.split("def update")[0]
    + """
def update(w, x, rate):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - 1) ** 2) + (w * w).sum() / 10)(w)
    return w - rate * grad, loss

step = nanguard.watch(jax.jit(update, donate_argnums=0), **options)
w = place(np.zeros(3, np.float32))
with nanguard.testing.capture_events() as events:
    for number in range(120):
        x = np.full((2, 3), 99 if (number, process) == (70, 1) else 1 + number % 2 / 5, np.float32)
        w, loss = step(w, place(x, "data"), 50.0 if number == 100 else 0.1)
print(json.dumps([[[e["step"], e["to_step"]] for e in events if "to_step" in e], float(loss)]))
"""
)


@pytest.mark.parametrize("lag", [0, 1])
def test_two_processes_roll_back_together(tmp_path, lag):
    options = {"on_error": "rollback", "spikes": "return[1]", "lag": lag}
    first, second = in_two_processes(ROLLING_BACK, tmp_path, options)
    assert first == second
    assert first[0][0] == [70, 70] and first[0][1] == [101, 64] and first[1] < 0.1
