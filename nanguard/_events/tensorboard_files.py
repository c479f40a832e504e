"""TensorBoard's event files, on a disk or in an object store."""

import collections
import os
import secrets
import socket
import time
from typing import Any

from nanguard._errors import UsageError, import_extra
from nanguard._events import files

_MOST_UNWRITTEN = 1_000_000  # records, while the store is down
_UPLOAD_INTERVAL = 60.0  # seconds


class EventFiles:
    """An object cannot be appended to, only sent again. So there each upload is a new file.

    This is not `SummaryWriter`, whose `flush` does not wait for its queue.
    """

    def __init__(self, logdir: str) -> None:
        self._records = import_extra("tensorboardX.record_writer", "tensorboard")
        self._event = import_extra("tensorboardX.proto.event_pb2", "tensorboard").Event
        url, stores = files.as_url(logdir), self._records.REGISTERED_FACTORIES
        if url and url.partition(":")[0] not in stores:  # it would be taken for a local folder
            known = ", ".join(f"{name}://" for name in stores)
            raise UsageError(
                f"TensorBoard cannot write to {url}. Give a folder, or one of {known}."
            )
        self._logdir, self._is_remote = url or logdir, url is not None
        self._records.directory_check(self._logdir)
        self._token, self._count = secrets.token_hex(4), 0
        self._unwritten = collections.deque[bytes](maxlen=_MOST_UNWRITTEN)
        self._due = 0.0
        self._writer = self._open()  # so that a folder which cannot be used is refused now

    def write(self, summary: Any, step: int, wall_time: float) -> None:
        event = self._event(summary=summary, step=step, wall_time=wall_time)
        self._unwritten.append(event.SerializeToString())

    def flush(self, *, is_urgent: bool) -> None:
        if not self._unwritten or (
            self._is_remote and not is_urgent and time.monotonic() < self._due
        ):
            return
        self._due = time.monotonic() + _UPLOAD_INTERVAL
        writer, self._writer = self._writer or self._open(), None  # a failure may spoil its file
        for record in self._unwritten:
            writer.write(record)
        if self._is_remote:
            writer.close()
        else:
            writer.flush()
            self._writer = writer
        self._unwritten.clear()

    def _open(self) -> Any:
        """Readers take the files of a folder in the order of their names."""
        self._count += 1
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        name += f".nanguard.{self._token}.{self._count:06}"
        writer = self._records.RecordWriter(os.path.join(self._logdir, name))
        header = self._event(wall_time=time.time(), file_version="brain.Event:2")
        writer.write(header.SerializeToString())
        return writer
