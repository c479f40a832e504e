import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import GOOD, logarithm
from tests.test_checks import TRANSFORMS

ABSTRACT = jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_print_shows_run_time_values_and_changes_nothing(transform):
    out = io.StringIO()
    result = transform(lambda x: nanguard.print("{label}", x * 7, file=out))(jnp.asarray(GOOD))
    jax.effects_barrier()
    np.testing.assert_array_equal(result, transform(lambda x: x * 7)(GOOD))
    assert "{label}: float32[" in out.getvalue()
    assert "(cpu" in out.getvalue()
    assert "21." in out.getvalue()


def test_print_cuts_long_arrays_and_can_leave_data_out(capsys):
    nanguard.print("long", jnp.arange(10_000.0))
    nanguard.print("bare", {"a": jnp.ones(2, jnp.bfloat16)}, print_data=False)
    long, bare = capsys.readouterr().out.splitlines()
    assert "..." in long and len(long) < 200
    assert bare == "bare['a']: bfloat16[2] (cpu:0)"


def test_static_print_runs_once_at_trace_time(capsys):
    fn = jax.jit(lambda x: nanguard.static_print("input", {"x": x}, 3))
    fn(GOOD), fn(GOOD)
    assert capsys.readouterr().out == "input {'x': float32[4]} 3\n"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: nanguard.watch(jax.jit(f))])
@pytest.mark.parametrize(
    ("format_trace", "operation"),
    [(nanguard.format_jaxpr, "= log"), (nanguard.format_stablehlo, "stablehlo.log")],
)
def test_traces_take_abstract_arguments_and_start_with_a_header(wrap, format_trace, operation):
    version, argument, *body = format_trace(wrap(logarithm), x=ABSTRACT).splitlines()
    assert version.endswith(f"jax {jax.__version__}")
    assert argument.endswith("x: bfloat16[2,3]")
    assert operation in "\n".join(body)


@pytest.mark.parametrize("trace", [jax.make_jaxpr(logarithm), jax.jit(logarithm).trace])
def test_a_jaxpr_or_a_traced_function_can_be_formatted(trace):
    assert "= log" in nanguard.format_jaxpr(trace(ABSTRACT))
    assert "stablehlo.log" in nanguard.format_stablehlo(trace(ABSTRACT))


def test_dumps_go_to_a_path_a_stream_or_stdout(tmp_path, capsys):
    expected, stream = nanguard.format_jaxpr(logarithm, ABSTRACT), io.StringIO()
    for destination in (tmp_path / "new" / "trace.txt", stream, None):
        nanguard.dump_jaxpr(destination, logarithm, ABSTRACT)
    written = (tmp_path / "new" / "trace.txt").read_text()
    assert written == stream.getvalue() == capsys.readouterr().out == expected
    nanguard.dump_stablehlo(stream, logarithm, ABSTRACT)
    assert "stablehlo.log" in stream.getvalue()
    with pytest.raises(nanguard.NanguardError, match="path, a stream or None"):
        nanguard.dump_jaxpr(logarithm, logarithm, ABSTRACT)
