import io
import json
import struct
import sys
import types

import jax
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboardX import record_writer
from wandb.proto.wandb_internal_pb2 import Record

import nanguard
from tests import training

pytestmark = pytest.mark.slow


def train_with(sink, after_step=lambda number: None):
    step = nanguard.watch(jax.jit(training.step), on_error="skip", history=4, name="train/<step>")
    nanguard.add_sink(sink)
    state = training.new_state()
    for number in range(8):
        state, _ = step(state, training.batch(number, poisoned=number in (3, 5)))
        nanguard.sync()
        after_step(number)
    nanguard.remove_sink(sink)


def test_tensorboards_reader_gets_the_counts_and_the_report(tmp_path):
    train_with(nanguard.sinks.TensorBoard(tmp_path))
    reader = EventAccumulator(str(tmp_path)).Reload()
    points = [(point.step, point.value) for point in reader.Scalars("nanguard/train_step/skipped")]
    assert points[-2:] == [(3, 1), (5, 2)]
    assert reader.Scalars("nanguard/train_step/absmax")[0].value > 0
    sizes = reader.Scalars("nanguard/train_step/leaf_rms/return.0.params.w")
    assert [point.step for point in sizes] == [0, 1, 2, 4, 6, 7]
    assert (
        0
        < sizes[0].value
        < reader.Scalars("nanguard/train_step/leaf_absmax/return.0.params.w")[0].value
    )
    (text,) = reader.Tensors("nanguard/train_step/report/text_summary")
    assert text.tensor_proto.string_val[0].decode().startswith("    NaN in train/<step> at step 3")


def shown_by_tensorboard(folder, tag):
    """Its server drops a tag's points from a step on when that step comes again."""
    points = []
    for file in sorted(folder.iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in (value for value in event.summary.value if value.tag == tag):
                points = [*(x for x in points if x[0] < event.step), (event.step, value)]
    return points


def test_no_later_event_erases_a_failure_from_tensorboard(tmp_path):
    nanguard.add_sink(sink := nanguard.sinks.TensorBoard(tmp_path))
    for number, x in [(40, -1.0), (7, 0.0), (7, 1.0)]:  # as after a rollback; each starts anew
        step = jax.jit(lambda number, x: jax.numpy.log(x))
        nanguard.watch(step, on_error="warn", name="step", step="number", spikes="*")(number, x)
    jax.jit(nanguard.watch(jax.numpy.log, name="step", spikes="*"))(1.0)  # a notice with no step
    nanguard.remove_sink(sink)
    counts = shown_by_tensorboard(tmp_path, "nanguard/step/failures")
    assert [(step, value.simple_value) for step, value in counts] == [(40, 2)]
    reports = shown_by_tensorboard(tmp_path, "nanguard/step/report/text_summary")
    assert [step for step, _ in reports] == [40, 41]
    assert "sees no spike" in str(
        shown_by_tensorboard(tmp_path, "nanguard/step/warning/text_summary")
    )


@pytest.mark.parametrize("outages", [0, 1])
def test_a_remote_log_is_sent_whole_and_once(outages, tmp_path, monkeypatch):
    sent, errors = [], [ConnectionError("the store is down")] * outages

    class Upload(io.BytesIO):
        """As tensorboardX's writer for S3: each flush sends all that has been written."""

        def __init__(self, url):
            self.file = tmp_path / url.rpartition("/")[2]

        def flush(self):
            if errors:
                raise errors.pop()
            sent.append(self.file.write_bytes(self.getvalue()))

        close = flush

        def __del__(self):
            pass

    store = types.SimpleNamespace(open=Upload, directory_check=lambda url: None)
    monkeypatch.setitem(record_writer.REGISTERED_FACTORIES, "store", store)
    train_with(nanguard.sinks.TensorBoard("store://bucket/run"))
    assert sum(sent) == sum(file.stat().st_size for file in tmp_path.iterdir())
    reader = EventAccumulator(str(tmp_path)).Reload()
    assert reader.Scalars("nanguard/train_step/skipped")[-1].value == 2
    assert len(reader.Scalars("nanguard/train_step/leaf_rms/return.0.params.w")) == 6


def test_a_store_that_tensorboard_cannot_write_to_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nanguard.NanguardError, match=r"cannot write to az://bucket/run.*s3://"):
        nanguard.sinks.TensorBoard("az://bucket/run")
    assert not list(tmp_path.iterdir())


def offline_records(folder):
    """What `wandb sync` would upload: protocol buffers in a LevelDB log of 32 KiB blocks."""
    log, record = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes(), b""
    header = struct.Struct("<IHB")
    position = header.size  # the file's own header is as long
    while position + header.size <= len(log):
        _, length, kind = header.unpack_from(log, position)
        position += header.size + length
        record += log[position - length : position]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""
        if (left := -position % 32768) < header.size:
            position += left


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("stride", [None, 10], ids=["counted steps", "explicit steps"])
def test_wandb_gets_the_counts_and_the_users_steps_survive(stride, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", dir=tmp_path) as run:
        train_with(
            nanguard.sinks.Wandb(run), lambda n: run.log({"mine": n}, step=stride and n * stride)
        )
    wandb.teardown()
    records = list(offline_records(tmp_path))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    mine = [(row["_step"], row["mine"]) for row in rows if "mine" in row]
    assert mine == [(number * (stride or 1), number) for number in range(8)]
    skips = {row.get("nanguard/step"): row.get("nanguard/train_step/skipped") for row in rows}
    assert (skips[3], skips[5]) == (1, 2)
    name = "nanguard/train_step/leaf_rms/return.0.params.w"
    assert [row["nanguard/leaf_step"] for row in rows if name in row][-4:] == [2, 4, 6, 7]
    summary = as_dict(item for record in records for item in record.summary.update)
    assert "# culprit" in summary["nanguard/train_step/report"]


def test_a_missing_client_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX.summary", None)
    with pytest.raises(ImportError, match="`tensorboard` extra"):
        nanguard.sinks.TensorBoard(tmp_path)


@pytest.mark.parametrize("log_every", [None, 4], ids=["user never logs", "user logs each epoch"])
def test_each_failure_is_its_own_point_in_wandb(log_every, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    step, bad = nanguard.watch(jax.jit(jax.numpy.log), on_error="warn"), [1, 2, 3, 5, 6]
    with wandb.init(mode="offline", dir=tmp_path) as run:
        nanguard.add_sink(sink := nanguard.sinks.Wandb(run))
        for number in range(8):
            step(-1.0 if number in bad else 1.0)
            if log_every and number % log_every == log_every - 1:
                nanguard.sync()
                run.log({"mine": number}, step=number // log_every)
        nanguard.sync()
    nanguard.remove_sink(sink)
    wandb.teardown()
    rows = [as_dict(r.history.item) for r in offline_records(tmp_path) if r.HasField("history")]
    points = [(row.get("nanguard/step"), row.get("nanguard/log/failures")) for row in rows]
    assert [point for point in points if point[1]] == list(zip(bad, range(1, 6), strict=True))
    mine = [(row["_step"], row["mine"]) for row in rows if "mine" in row]
    assert mine == ([(0, 3), (1, 7)] if log_every else [])


def audited_with(sink):
    def grow(x):
        with jax.named_scope("logits"):
            return x * 2

    step, x = nanguard.watch(jax.jit(grow), name="grow", audit_every=2), jax.numpy.ones(2)
    nanguard.add_sink(sink)
    for _ in range(5):
        x = step(x)
    nanguard.sync()
    nanguard.remove_sink(sink)


def test_tensorboard_charts_each_layers_largest_activation(tmp_path):
    audited_with(nanguard.sinks.TensorBoard(tmp_path))
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("nanguard/grow/layer_absmax/logits")
    assert [(point.step, point.value) for point in points] == [(0, 2), (2, 8), (4, 32)]


def test_wandb_charts_each_layers_largest_activation(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", dir=tmp_path) as run:
        audited_with(nanguard.sinks.Wandb(run))
    wandb.teardown()
    rows = [as_dict(r.history.item) for r in offline_records(tmp_path) if r.HasField("history")]
    name = "nanguard/grow/layer_absmax/logits"
    assert [(x["nanguard/step"], x[name]) for x in rows if name in x] == [(0, 2), (2, 8), (4, 32)]
