"""Read a stream without end, from a position that can be saved and restored exactly."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypedDict

from harness.data.example_checksums import content_checksum
from harness.engine.randomness import reseed
from harness.errors import FullKeyError

_EXAMPLES_PER_ANCHOR = 256
_CHECKS_PER_ANCHOR = 4
# An example is sought in the current pass, then in a new pass, then in a new copy of the stream.
_ATTEMPTS = 3


class _Anchor(TypedDict):
    """A point in a pass that the stream can be put back to. Checkpoints store these keys."""

    stream: Any
    """The stream's `state_dict()`."""
    at: int
    """How many examples of the pass had been read."""
    checks: list[str]
    """The checksums of the next few examples."""


class StreamCursor:
    """An iterator over a stream, which begins a new pass whenever the stream ends.

    Each example is seeded by its position, so that its random transforms repeat. With
    `sets_epoch`, a stream that has `set_epoch` is told the number of each pass, to shuffle by.

    A stream's `state_dict()` may leave something out, such as a shuffle buffer. So the cursor saves
    an anchor: the stream's state a little earlier, with checksums of the examples that followed.
    To resume, it seeks to the anchor and reads on. If that gives other examples, or the stream has
    no state, it reads the pass again from its start.
    """

    def __init__(self, stream: Any, seed: int, worker: int, sets_epoch: bool = True) -> None:
        self._sets_epoch = sets_epoch
        self._original_stream = stream
        self._seed = seed
        self._worker = worker
        self._stream = _unread_copy(stream)
        self._iterator: Iterator[Any] | None = None
        self._completed_passes = 0
        self._read_in_pass = 0
        # Whether loading the stream's state brings it to the same place. None until that is tried.
        self._can_seek: bool | None = None
        # The anchor to save, and after it any newer one that does not have all its checks yet.
        self._anchors: list[_Anchor] = []
        # These two serve `_restarted_at_loaded_state`.
        self._pass_began_with_seek = False
        self._state_after_seek: str | None = None

    def __iter__(self) -> StreamCursor:
        return self

    def __next__(self) -> Any:
        if self._can_seek is None:
            self._can_seek = _has_state(self._stream) and self._try_seeking()
        for _ in range(_ATTEMPTS):
            examples = self._read_at_most_one()
            if examples and not self._restarted_at_loaded_state():
                self._read_in_pass += 1
                if self._can_seek:
                    self._update_anchors(examples[0])
                return examples[0]
            if self._read_in_pass == 0:  # the stream did not go back to its start by itself
                self._replace_stream()
            else:
                self._completed_passes += 1
            self._begin_pass()
        raise FullKeyError("data.train", "the stream has no examples left, even from its start")

    def state_dict(self) -> dict[str, Any]:
        """Return the position, with the anchor from which to reach it, if there is one."""
        anchor = self._anchors[0] if self._anchors else {"stream": None}
        position = {"passes": self._completed_passes, "read": self._read_in_pass}
        return {**position, **copy.deepcopy(anchor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a position that `state_dict` returned."""
        self._completed_passes = state["passes"]
        self._begin_pass()
        if state["read"] == 0:
            self._can_seek = None
        else:
            self._can_seek = state["stream"] is not None

        if self._can_seek and not self._seek_to_anchor(state):
            # The stream's state leaves something out, so read the pass again from its start.
            self._can_seek = False
            self._anchors = []
            self._replace_stream()
            self._completed_passes = state["passes"]
            self._begin_pass()
        while self._read_in_pass < state["read"]:
            next(self)

    def _begin_pass(self) -> None:
        self._read_in_pass = 0
        self._iterator = None

    def _replace_stream(self) -> None:
        self._stream = _unread_copy(self._original_stream)
        self._pass_began_with_seek = False

    def _read_at_most_one(self) -> list[Any]:
        """Return a list of the next example, or an empty list at the end of the pass."""
        reseed(self._seed, self._worker, self._completed_passes, self._read_in_pass)
        if self._iterator is None:
            if self._sets_epoch and hasattr(self._stream, "set_epoch"):
                self._stream.set_epoch(self._completed_passes)
            self._iterator = iter(self._stream)
        return list(islice(self._iterator, 1))

    def _seek_to_anchor(self, state: dict[str, Any]) -> bool:
        """Load the anchor in `state`, and return whether the examples after it pass its checks."""
        at = state["at"]
        checks = state["checks"]
        self._stream.load_state_dict(copy.deepcopy(state["stream"]))
        self._read_in_pass = at
        self._pass_began_with_seek = True
        self._state_after_seek = None
        self._anchors = [_Anchor(stream=state["stream"], at=at, checks=[])]
        return all(content_checksum([next(self)]) == check for check in checks)

    def _update_anchors(self, example: Any) -> None:
        """Take a new anchor if one is due after `example`, or else add to the newest's checks."""
        if self._read_in_pass % _EXAMPLES_PER_ANCHOR == 1:
            stream_state = copy.deepcopy(self._stream.state_dict())
            anchor = _Anchor(stream=stream_state, at=self._read_in_pass, checks=[])
            if self._read_in_pass == 1:  # the anchors of the last pass are of no use in this one
                self._anchors = [anchor]
            else:
                self._anchors = [*self._anchors[-1:], anchor]
            return

        newest = self._anchors[-1]
        if len(newest["checks"]) < _CHECKS_PER_ANCHOR:
            newest["checks"].append(content_checksum([example]))
            if len(newest["checks"]) == _CHECKS_PER_ANCHOR:
                self._anchors = [newest]

    def _restarted_at_loaded_state(self) -> bool:
        """Return whether the example just read began a new pass in the middle of the stream.

        Hugging Face's streams begin every later pass at the state that was loaded. That shows when
        the first example of the next pass leaves the same state as the first after the seek did.
        """
        if not self._pass_began_with_seek:
            return False
        if self._read_in_pass > 0:
            if self._state_after_seek is None:
                self._state_after_seek = repr(self._stream.state_dict())
            return False
        self._pass_began_with_seek = False
        return repr(self._stream.state_dict()) == self._state_after_seek

    def _try_seeking(self) -> bool:
        """Return whether a seek to just after the first example gives the right next examples.

        A pass's first anchor may be saved before any example has followed it, and so with no
        checks. That seek is therefore tried in advance, on two copies of the stream.
        """
        arguments = (self._original_stream, self._seed, self._worker, self._sets_epoch)
        uninterrupted = StreamCursor(*arguments)
        resumed = StreamCursor(*arguments)
        uninterrupted._can_seek = True
        next(uninterrupted)
        resumed.load_state_dict(uninterrupted.state_dict())
        expected = content_checksum(islice(uninterrupted, _CHECKS_PER_ANCHOR))
        return content_checksum(islice(resumed, _CHECKS_PER_ANCHOR)) == expected


def _has_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def _unread_copy(stream: Any) -> Any:
    """Copy a stream that tracks its position, so that each reader begins at its start."""
    return copy.deepcopy(stream) if _has_state(stream) else stream
