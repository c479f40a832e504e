"""What works with a jitted function works with a watched one."""

import copy
import functools
import gc
import inspect
import pickle
import traceback
import weakref
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import pytest

import nanguard
from tests.helpers import BAD, GOOD, assert_blames_culprit, failure, logarithm, named, run, script


@nanguard.watch
@jax.jit
def module_level(x):
    return logarithm(x)


@pytest.fixture(params=["watch", "switch"])
def jit(request):
    if request.param == "watch":
        return lambda fn, **options: nanguard.watch(jax.jit(fn), **options)
    return lambda fn, **options: (nanguard.enable(**options), jax.jit(fn))[1]


def test_clear_cache_traces_again(jit):
    scale = [1.0]
    step = jit(lambda x: x * scale[0])
    step(1.0)
    scale[0] = 2.0
    assert step(1.0) == 1
    step.clear_cache()
    assert step(1.0) == 2


def test_jitting_a_function_again_traces_and_compiles_once(jit):
    traces, compilations = [], []

    def step(x):
        traces.append(1)
        return x * 2

    def listener(event, *args, **kwargs):
        compilations.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    for _ in range(3):
        jit(step)(GOOD)
    jit(step).lower(GOOD)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert (len(traces), len(compilations)) == (1, 1)


@pytest.mark.parametrize("options", [{}, {"lag": 2}, {"on_error": "warn"}], ids=str)
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_function_frees_its_arrays(jit, options, in_a_cycle):
    class Model:
        def step(self, x):
            return x + self.table

    model = Model()
    model.table = jnp.ones(1000)
    step = jit(model.step, **options)
    model.own_step = step if in_a_cycle else None
    arrays = [weakref.ref(x) for x in (model.table, step(step(jnp.ones(1000))))]
    del model, step
    gc.collect(), gc.collect()
    assert [array() for array in arrays] == [None, None]


def test_a_dropped_function_still_tells_its_last_failure():
    nanguard.watch(jax.jit(lambda x: logarithm(x)), lag=2)(BAD)
    gc.collect()
    assert_blames_culprit(failure(nanguard.sync).report)


@pytest.mark.parametrize("wrap", [jax.jit, functools.partial, lambda f: module_level])
@pytest.mark.parametrize("send", [copy.deepcopy, lambda f: pickle.loads(cloudpickle.dumps(f))])
def test_a_copy_is_guarded_in_the_same_way(wrap, send, events):
    step = nanguard.watch(wrap(lambda x: logarithm(x)), name="mine")
    step(GOOD)
    report = failure(send(step), BAD).report
    assert (report.function, report.origin.primitive) == ("mine", "log")
    assert named(events, "warning") == []


def test_a_modules_function_travels_by_name():
    assert pickle.loads(pickle.dumps(module_level)) is module_level


@pytest.mark.slow
def test_a_function_of_the_main_module_reaches_workers(tmp_path):
    program = """
        import multiprocessing, pathlib, cloudpickle, jax, nanguard

        @nanguard.watch(name="mine")
        @jax.jit
        def ratio(x):
            return x / x

        if __name__ == "__main__":
            pathlib.Path("sent").write_bytes(cloudpickle.dumps(ratio))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(ratio, [2.0]))
        """
    assert run(script(tmp_path, program), cwd=tmp_path).stdout == "1.0\n"
    assert failure(pickle.loads((tmp_path / "sent").read_bytes()), 0.0).report.function == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 2])
def test_a_forked_worker_fails_and_reaches_the_sinks(lag, tmp_path):
    program = f"""
        import multiprocessing, jax, jax.numpy as jnp, nanguard
        nanguard.add_sink(nanguard.sinks.JsonLines("events"))
        step = nanguard.watch(jax.jit(jnp.log), lag={lag})
        for x in (1.0, -1.0):
            worker = multiprocessing.get_context("fork").Process(target=step, args=[x])
            worker.start()
            worker.join()
            print(worker.exitcode)
        """
    result = run(script(tmp_path, program), cwd=tmp_path)
    assert (result.stdout, "Origin   log" in result.stderr) == ("0\n1\n", True)
    events = (tmp_path / "events").read_text()
    assert (events.count("nanguard.started"), events.count("nanguard.failure")) == (2, 1)


def test_a_decorator_between_two_watches_is_kept():
    inner = nanguard.watch(jax.jit(logarithm))
    doubled = functools.wraps(inner)(lambda x: 2 * inner(x))
    assert (nanguard.watch(doubled)(GOOD) == 2 * inner(GOOD)).all()


def test_watch_and_enable_show_their_keywords_and_defaults():
    for function in (nanguard.watch, nanguard.enable):
        shown = {p.name: p.default for p in inspect.signature(function).parameters.values()}
        assert (shown["on_error"], shown["lag"], shown["max_skips"]) == ("raise", 0, 10)
    assert all(f"{name}:" in nanguard.watch.__doc__ for name in shown)


def raises(x):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("call", "users_frame"),
    [
        (lambda: module_level(BAD), "<lambda>"),
        (lambda: nanguard.watch(lambda x: nanguard.watch(logarithm)(x))(BAD), "<lambda>"),
        (lambda: nanguard.watch(jax.jit(raises))(BAD), "raises"),
        (lambda: nanguard.watch(raises, at="ops")(BAD), "raises"),
        (lambda: jax.vmap(module_level)(BAD), "<lambda>"),
        (lambda: nanguard.watch(jax.jit(logarithm), ignore="nothing")(BAD), "<lambda>"),
        (lambda: nanguard.watch(logarithm, lag=-1), "<lambda>"),
        (lambda: nanguard.check_finite(float("nan")), "<lambda>"),
        (lambda: (nanguard.watch(logarithm, lag=1)(BAD), nanguard.sync()), "<lambda>"),
        (lambda: (nanguard.enable(), jax.jit(lambda x: x / x)(0.0)), "<lambda>"),
    ],
)
def test_a_traceback_has_the_users_frames_and_at_most_two_of_ours(call, users_frame):
    with pytest.raises((nanguard.NanguardError, KeyError)) as caught:
        call()
    text = "".join(traceback.format_exception(caught.value))
    assert text.count(f'File "{Path(nanguard.__file__).parent}/') <= 2
    assert f"in {users_frame}\n" in text
