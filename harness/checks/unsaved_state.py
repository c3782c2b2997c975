"""Name the attributes that a run has changed, and that its checkpoints don't restore."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from harness.checks.gradient_hooks import count_gradient_hooks
from harness.checks.ownership import is_users
from harness.checks.python_state import digests, holds_tensors
from harness.engine.hook import Hook
from harness.engine.train_state import TrainState

_MISSING = "missing"
_SET_BY_THE_ENGINE = ("engine_step", "engine_findings")


class UnsavedState:
    """Compares the plain attributes of the model, the task and the hooks with their first values.

    Each attribute is known by its place, such as `model.encoder.table` or `hooks.mine.calls`. A
    checkpoint stores a digest of each one that has changed. After a resume, those whose digest is
    another are the ones that were lost. The gradient hooks of a layer or a parameter count as one
    such attribute.
    """

    def __init__(self, state: TrainState, hooks: Mapping[str, Hook]) -> None:
        self._state = state
        self._hooks = {n: h for n, h in hooks.items() if is_users(h) and not h.reports_only}
        self._initial = self.digests()

    def changed(self) -> dict[str, str]:
        """Return the digest of each attribute that is not as it was built."""
        now = self.digests()
        changed = {}
        for place in {**self._initial, **now}:
            if now.get(place) != self._initial.get(place):
                changed[place] = now.get(place, _MISSING)
        return changed

    def lost_since(self, saved: Mapping[str, str]) -> list[str]:
        """Return the places in `saved`, an earlier `changed()`, that now have another content."""
        now = self.digests()
        return [place for place, digest in saved.items() if now.get(place, _MISSING) != digest]

    def would_lose_any(self) -> bool:
        """Return whether a checkpoint would lack something of the model or the task as they are."""
        restored = set()
        for place, value in self._state.model_attributes.changed().items():
            if not isinstance(value, bool):
                module, _, key = place.rpartition(":")
                restored.add(_place("model", module, key))
        task_state = self._state.task_state.state_dict()
        restored.update(f"task.{name}" for name in task_state.get("attributes", {}))
        declared = ("hooks.", "task.") if "declared" in task_state else ("hooks.",)
        return any(p not in restored and not p.startswith(declared) for p in self.changed())

    def in_hooks_without_state_dict(self, places: Iterable[str]) -> list[str]:
        """Return those of the places that are in a hook of which a checkpoint holds nothing.

        A hook that has a state dict has chosen what it keeps, and may leave out a time or a file.
        """
        names = [name for name, hook in self._hooks.items() if not hook.state_dict()]
        prefixes = tuple(f"hooks.{name}." for name in names)
        return [place for place in places if place.startswith(prefixes)]

    def digests(self) -> dict[str, str]:
        """Return the digest of every attribute, by its place."""
        by_place = {}
        for root, name, holder in self._holders():
            for key, digest in digests(holder).items():
                if key not in _SET_BY_THE_ENGINE:
                    by_place[_place(root, name, key)] = digest
        for place, count in count_gradient_hooks(self._state).items():
            by_place[place] = str(count)
        return by_place

    def _holders(self) -> Iterator[tuple[str, str, object]]:
        state = self._state
        for root, container in (("model", state.model), ("task", state.task_modules)):
            for name, module in container.named_modules():
                if is_users(module):
                    yield root, name, module
        if is_users(state.task):
            yield "task", "", state.task
        for name, hook in self._hooks.items():
            yield "hooks", name, hook


def without_caches(places: Collection[str], saved: Mapping[str, str]) -> list[str]:
    """Return the places that look like state, and not like a cache that will be built again.

    A cache is a tensor, and the numbers beside it may describe it. So an object with a changed
    tensor is left out whole.
    """
    with_caches = {_holder(place) for place, digest in saved.items() if holds_tensors(digest)}
    return [place for place in places if _holder(place) not in with_caches]


def _place(root: str, holder: str, key: str) -> str:
    return f"{root}.{holder}.{key}" if holder else f"{root}.{key}"


def _holder(place: str) -> str:
    return place.rpartition(".")[0]
