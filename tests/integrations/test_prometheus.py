import json
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import jax
import prometheus_client
import pytest

import nanguard
from tests import training
from tests.helpers import BAD, GOOD, ROOT, logarithm

pytestmark = pytest.mark.slow

RULES = ROOT / "dashboards" / "alerts.yml"
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def query(tmp_path):
    """A real Prometheus on loopback, scraping a sink."""
    registry = prometheus_client.CollectorRegistry()
    nanguard.add_sink(sink := nanguard.sinks.Prometheus(registry))
    exporter, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    target = {"targets": [f"127.0.0.1:{exporter.server_port}"]}
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "training", "static_configs": [target]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    server = subprocess.Popen(["prometheus", *flags, "--storage.tsdb.path=data"], cwd=tmp_path)

    def wait_for(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        for _ in range(300):
            try:
                if result := json.load(direct.open(url))["data"]["result"]:
                    return result
            except OSError:
                pass  # still starting
            time.sleep(0.2)
        pytest.fail(f"No data for {expression}")

    yield wait_for
    server.terminate()
    server.wait()
    exporter.shutdown()
    nanguard.remove_sink(sink)


def test_the_alert_fires_on_the_first_failure_and_every_panel_has_data(query):
    step = nanguard.watch(jax.jit(training.step), on_error="skip", history=8)
    training.train(step, 5)
    query("count_over_time(nanguard_failures_total[1m]) > 3 and nanguard_failures_total == 0")
    query("absent(ALERTS)")

    training.train(step, 5, poisoned={2})
    (alert,) = query('ALERTS{alertstate="firing"}')
    assert (alert["metric"]["alertname"], alert["metric"]["function"]) == (
        "NanguardBadStep",
        "step",
    )

    training.train(step, 9, poisoned={1, 3, 5})
    nanguard.sync()
    query("nanguard_skipped_total == 4 and nanguard_failures_total == 4")
    for panel in json.loads((ROOT / "dashboards" / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            assert query(target["expr"])[0]["metric"] == {"function": "step"}


@pytest.mark.parametrize(
    ("values", "firing"),
    [("0x30", []), ("0 0 0 1x27", [5]), ("1x30", [5]), ("0 0 1 stale", [5]), ("1x18 2x9", [5, 20])],
    ids=["healthy", "later", "before the first scrape", "then died", "again"],
)
def test_promtool_passes_the_rules(values, firing, tmp_path):
    labels = {"function": "f", "instance": "i", "severity": "critical"}
    alert = {"exp_labels": labels, "exp_annotations": {"summary": "NaN or Inf in f on i"}}
    series = {"series": 'nanguard_failures_total{function="f",instance="i"}', "values": values}
    expected = [
        {
            "eval_time": f"{t}m",
            "alertname": "NanguardBadStep",
            "exp_alerts": [alert] * (t in firing),
        }
        for t in (5, 20)
    ]
    test = {"interval": "1m", "input_series": [series], "alert_rule_test": expected}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    for command in (["check", "rules", RULES], ["test", "rules", tmp_path / "test.yml"]):
        assert subprocess.run(["promtool", *command]).returncode == 0


def test_two_sinks_can_share_a_registry():
    registry = prometheus_client.CollectorRegistry()
    event = {"event": "nanguard.failure", "function": 'a"\nb', "step": None, "time": "2030-01-01"}
    for _ in range(2):
        nanguard.sinks.Prometheus(registry)(event)
    assert registry.get_sample_value("nanguard_failures_total", {"function": 'a"\nb'}) == 2


def test_failures_and_their_repeats_are_counted_by_cause():
    registry = prometheus_client.CollectorRegistry()
    step = nanguard.watch(jax.jit(logarithm), on_error="warn")
    nanguard.add_sink(sink := nanguard.sinks.Prometheus(registry))
    for x in (BAD, BAD, BAD, 0 * GOOD):
        step(x)
    nanguard.sync()
    nanguard.remove_sink(sink)
    labels = {"function": "logarithm"}
    assert registry.get_sample_value("nanguard_failures_total", labels) == 4
    for cause, count in {"outside_domain": 3, "pole": 1}.items():
        assert (
            registry.get_sample_value("nanguard_causes_total", labels | {"cause": cause}) == count
        )
