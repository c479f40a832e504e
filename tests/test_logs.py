"""Events arrive under each set-up in structlog's guide to the standard library."""

import io
import json
import logging
import logging.config
import os
import pty

import absl.logging
import jax
import jax.numpy as jnp
import pytest
import structlog
from structlog import processors, stdlib

import nanguard
from tests.helpers import BAD, GOOD, logarithm, named, run


class ExtrasAsJson(logging.Formatter):
    def format(self, record):
        return json.dumps(vars(record) | {"event": record.getMessage()}, default=str)


CHAIN = [stdlib.filter_by_level, stdlib.add_logger_name, stdlib.PositionalArgumentsFormatter()]
AS_JSON = stdlib.ProcessorFormatter(processors=[processors.JSONRenderer()])
# The last processor, the wrapper, and the handler's formatter.
SET_UPS = {
    "not integrated": (None, None, None),
    "rendered by structlog": (processors.JSONRenderer(), stdlib.BoundLogger, None),
    "kwargs": (stdlib.render_to_log_kwargs, stdlib.BoundLogger, ExtrasAsJson()),
    "args and kwargs": (stdlib.render_to_log_args_and_kwargs, stdlib.BoundLogger, ExtrasAsJson()),
    "ProcessorFormatter": (stdlib.ProcessorFormatter.wrap_for_formatter, None, AS_JSON),
    "asyncio": (processors.JSONRenderer(), stdlib.AsyncBoundLogger, None),
}


@pytest.fixture
def log_to(monkeypatch):
    logger = logging.getLogger("nanguard")
    monkeypatch.setattr(logger, "propagate", False)

    def configure(set_up, *streams):
        renderer, wrapper, formatter = SET_UPS[set_up]
        monkeypatch.setattr(logger, "handlers", list(map(logging.StreamHandler, streams)))
        for handler in logger.handlers:
            handler.setFormatter(formatter)
        if renderer:
            structlog.configure(
                [*CHAIN, renderer], wrapper_class=wrapper, logger_factory=stdlib.LoggerFactory()
            )

    yield configure
    structlog.reset_defaults()


@pytest.fixture
def terminal():
    screen, device = pty.openpty()
    with open(device, "w") as stream:
        yield stream, lambda: os.read(screen, 1 << 16).decode()
    os.close(screen)


def fail():
    nanguard.watch(jax.jit(logarithm), on_error="warn")(BAD)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_whole_failure_arrives(set_up, log_to):
    log_to(set_up, file := io.StringIO())
    with structlog.contextvars.bound_contextvars(name="run 7"):
        fail()
    event = json.loads(file.getvalue())
    assert (event["event"], event["origin"]["primitive"]) == ("nanguard.failure", "log")
    assert "NaN in logarithm" in event.get("nanguard_message", event.get("message"))
    assert event.get("nanguard_name", event["name"]) == "run 7"


@pytest.mark.parametrize("set_up", ["not integrated", "rendered by structlog"])
def test_a_terminal_gets_one_short_line(set_up, log_to, terminal):
    log_to(set_up, terminal[0])
    fail()
    (line,) = terminal[1]().splitlines()
    assert "NaN in logarithm at step 0: log" in line
    assert len(line) < 400


def test_a_file_beside_the_terminal_still_gets_json(log_to, terminal):
    log_to("not integrated", terminal[0], file := io.StringIO())
    fail()
    assert terminal[1]().startswith("nanguard.failure: NaN in logarithm")
    assert json.loads(file.getvalue())["origin"]["primitive"] == "log"


@pytest.mark.slow
def test_dict_config_after_the_import_does_not_turn_the_logger_off():
    code = (
        "import logging.config, nanguard\n"
        "handlers = {'err': {'class': 'logging.StreamHandler'}}\n"
        "root = {'handlers': ['err']}\n"
        "logging.config.dictConfig({'version': 1, 'handlers': handlers, 'root': root})\n"
        "nanguard.check_finite(float('nan'))"
    )
    assert '{"event": "nanguard.failure"' in run("-c", code).stderr


def test_odd_values_in_the_log_context_cost_only_themselves(events, as_released):
    donated, circle = jnp.ones(2), []
    circle.append(circle)
    step = nanguard.watch(jax.jit(lambda w, x: w + logarithm(x).sum(), donate_argnums=0))
    with structlog.contextvars.bound_contextvars(weights=donated, circle=circle, run=7):
        assert step(donated, GOOD).shape == (2,)
    (event,) = named(events, "started")
    assert (event["circle"], event["run"]) == ("<list>", 7)


NESTED = logging.LoggerAdapter(logging.LoggerAdapter(logging.getLogger("app")))


@pytest.mark.parametrize("logger", [logging, absl.logging, NESTED, None])
def test_whatever_people_log_with_gets_the_event(logger, caplog):
    logging.getLogger("nanguard").disabled = True  # as `dictConfig` leaves it
    nanguard.watch(jax.jit(logarithm), on_error="warn", logger=logger)(BAD)
    assert json.loads(caplog.messages[-1])["event"] == "nanguard.failure"
