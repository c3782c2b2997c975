"""What checkpoints, launch.json and result.json hold. A field's name is its stored key."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar
from unicodedata import normalize

from harness.errors import InputError
from harness.system.nested import map_nested

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 3
"""The version of all that is stored. `harness.store.migrate` knows the earlier ones."""

REPORTS_ONLY = "_reports_only_"
"""Marks a hook in a config as no part of the run's identity."""

Config = dict[str, Any]
"""A run's settings as plain data, with nothing of Hydra's left in them."""

DEFAULTS_FORMAT = "defaults_of_format"
"""The key of a config that says in which format its folder began, if not in the present one."""

ReadingStep = Literal["compositing", "validation_aliases", "shared_scale"]
"""A step in reading data: putting transparent images on white, taking `x_valid` for `x_val`, or
scaling every set of images as the training set is."""


class Damaged(InputError):
    """A stored file is not as it was written."""


def defaults_format(config: Config) -> int:
    """Return the format whose defaults a config goes by."""
    return int(config.get(DEFAULTS_FORMAT) or FORMAT)


def with_defaults_format(config: Config, version: int | None) -> Config:
    """Return `config`, marked as going by that format's defaults, unless it is marked already."""
    if version in (None, FORMAT) or config.get(DEFAULTS_FORMAT):
        return config
    return {**config, DEFAULTS_FORMAT: version}


def refuse_newer(path: Path, version: object) -> None:
    """Refuse a file that a later release wrote, since this one would misread it."""
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            path, f"has format {version}, and this version reads up to {FORMAT}. Upgrade"
        )


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """What is known of the data once it is loaded."""

    fingerprint: str
    """A checksum of all the sets, by which a resume notices that the data has changed."""
    examples_checksum: str | None = None
    """A checksum of all values in a dataset's examples, where `fingerprint` sees only numbers."""
    training_checksum: str | None = None
    """A checksum of the training set alone, by which a branch knows that it is new."""
    input_shape: tuple[int, ...] | None = None
    num_classes: int | None = None
    """How many outputs a model needs."""
    targets: str | None = None
    """`classes`, `values`, `tokens` or `texts` (for a decoder to generate), where known."""
    validated_on: str = "val"
    """`test` when there is no validation set and the test set stands in."""
    has_test: bool = False
    channels_last: bool = False
    classes: tuple[str, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resized_to: int | None = None
    """The side of the square that images were scaled and cropped to."""
    tokens_are_bytes: bool = False
    labels_are_inputs: bool = False
    """Whether a batch's labels are its input tokens, which the loss must shift."""
    class_counts: tuple[int, ...] | None = None
    """The training examples of each class."""
    seen_rows: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Which rows the weights are trained on: see `harness.data.seen_rows`."""
    end_tokens: tuple[int, ...] = ()
    """The tokens with which a language model learns to end an answer."""
    added_tokens: tuple[int, int] | None = None
    """The range of ids that were added to the tokenizer's vocabulary."""
    largest_token: int | None = None
    """For a table of texts: the highest id in it."""
    pad_token: int | None = None
    """For a table of texts: the id that its batches are padded with."""
    target_scale: float | None = None
    """What targets that were standardised were divided by."""
    preparation: dict[str, Any] | None = None
    """How rows became inputs, such as a table's scales. The same weights need the same again."""

    def has_other_classes(self, other: DataInfo) -> bool:
        """Return whether both name their classes, and the names or their order differ."""
        if not (self.classes and other.classes):
            return False
        # File systems differ in how they spell an accented letter in a folder's name.
        names = [normalize("NFC", name) for name in self.classes]
        other_names = [normalize("NFC", name) for name in other.classes]
        return names != other_names

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 where it is not known."""
        return self.num_classes or len(self.classes or ())


class Best(TypedDict):
    """The evaluation at which the monitored metric was best."""

    step: int
    metric: str
    value: float


@dataclass
class Evaluations:
    """What evaluations have found so far."""

    metrics: dict[str, float] = field(default_factory=dict)
    best: Best | None = None
    stopped_early: bool = False


@dataclass
class Cost:
    """The seconds and updates that a run has spent itself, without those of a shared prefix."""

    elapsed: float = 0.0
    computed_steps: int = 0


@dataclass
class Flags:
    """The frozen parameters, and the modules of the model and of the task that are in eval mode."""

    frozen: list[str]
    in_eval: list[str]
    task_in_eval: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    """The plain attributes of the model's modules that have changed, as `module:attribute`."""


@dataclass(kw_only=True)
class State:
    """All that changes as a run trains."""

    step: int
    lr: float | None
    """The rate of the last update."""
    model: dict[str, Tensor]
    evaluated_model: dict[str, Tensor] | None
    """The weights that metrics describe, if they are not `model`."""
    optimizer: dict[str, Any]
    groups: list[list[Any]]
    """The names of each parameter group's members."""
    scaler: dict[str, Any]
    skipped_steps: int
    hooks: dict[str, dict[str, Any]]
    rng: dict[str, int]
    """The seed. With `step` it fixes all randomness."""
    data_position: Any
    progress: Evaluations
    cost: Cost
    flags: Flags | None = None
    """A stored state may lack this key and those below: see `harness.store.migrate`."""
    task: dict[str, Any] = field(default_factory=dict)
    """The task's declared state, changed attributes, modules (`held`) and other parameters
    (`loose`)."""
    tuned: list[dict[str, Any]] = field(default_factory=list)
    """For each group, the settings that a hook has changed: as configured, and as they are."""
    started_hooks: list[str] = field(default_factory=list)
    """The hooks whose `on_fit_start` has had its effect on `flags`."""
    shards: dict[str, Any] | None = None
    """Under `trainer.shard`: the `folder` beside it that has its tensors, and the `checksums`."""
    legs: list[list[Any]] = field(default_factory=list)
    """The run's batch sizes and data, as the fields of each `harness.clock.batches.Segment`."""
    kept: list[int] = field(default_factory=list)
    """The checkpoints so far that `trainer.keep_at` has named."""
    findings: dict[str, Any] = field(default_factory=dict)
    """What was found out about the model and the loss: see `harness.engine.findings`."""
    digests: dict[str, str] = field(default_factory=dict)
    """A digest of each plain attribute that has changed, by which a resume names what it lost."""


@dataclass(kw_only=True)
class Checkpoint(State):
    """A state, and the run that it belongs to."""

    config: Config
    inputs: dict[str, str]
    """Checksums of the data and of any rates file."""
    data: DataInfo
    signatures: list[str] = field(default_factory=list)
    """Those of the code that `config` names: see `harness.store.signatures`."""
    format: int = FORMAT


AnyState = TypeVar("AnyState", bound=State)


def map_state(
    state: AnyState,
    parts: Iterable[str],
    change: Callable[[Any], Any],
    where: Callable[[Any], bool],
) -> AnyState:
    """Return a copy of `state` with `map_nested` applied to the fields that `parts` names."""
    changed = {part: map_nested(getattr(state, part), change, where) for part in parts}
    return replace(state, **changed)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How a run or a sweep was started. `harness.fit` leaves it empty."""

    cwd: str = ""
    flags: dict[str, str | None] = field(default_factory=dict)
    """Hydra's --config-dir, --config-path and --config-name."""
    overrides: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    """The arguments that would start it again."""
    choices: dict[str, str] = field(default_factory=dict)
    """The option taken from each config group."""
    chosen: list[str] = field(default_factory=list)
    """The optimizer keys that the user set, on the command line or in an experiment."""
    branch_point: list[str] = field(default_factory=list)
    """For a job of `branch -m`: the path that the user pointed at, and any --best or --at."""
    signatures: list[str] = field(default_factory=list, compare=False)
    """Those of the code that this record and the run's config name."""


@dataclass(frozen=True, kw_only=True)
class HalvingRules:
    """How halving judges a sweep's settings. That follows from the format that it began in."""

    follows_the_ranking: bool = True
    """Whether every round compares what the report ranks by. If not, the early ones compare the
    loss, and all take the latest evaluation."""
    waits_for_thaws: bool = True
    allows_for_noise: bool = True


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, as `harness.fit` returns it and result.json holds it.

    `status` is `finished`, `stopped` (to be resumed), `pruned`, `diverged` or `failed`, and `step`
    is the number of updates completed. `metrics` has the last evaluation's metrics by name, such as
    `val_loss`. `best` has the `step`, `metric` and `value` of the best evaluation, and `test` has
    the test set's scores. Either is None if there was none.
    """

    status: str
    """`finished`, `stopped` (to be resumed), `pruned` (by halving, and resumable), `diverged`
    or `failed`."""
    step: int = 0
    total_steps: int = 0
    computed_steps: int = 0
    skipped_steps: int = 0
    elapsed: float = 0.0
    monitor: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    best: Best | None = None
    test: dict[str, float | None] | None = None
    test_step: int | None = None
    """The step of the weights that `test` describes: the last, or with early stopping the best."""
    validated_on: str | None = None
    signal: int = 0
    error: str | None = None
    pruned: str | None = None
    """Why halving dropped it."""
    threads: int | None = None
    device: str | None = None
    """The kind of device, such as `cuda`."""
    ranks: int | None = None
    micro_batch_size: int | None = None
    """0 stands for whole batches."""
    findings: dict[str, Any] = field(default_factory=dict)
    """What was found out about the model and the loss."""
    probe_loss: float | None = None
    """For a finished run of `fit`: the loss of a few examples, which shows if the code changes."""
    data: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Checksums of the data and of any rates file."""
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def over(self) -> bool:
        """Whether starting the run again would change nothing."""
        return self.status in ("finished", "diverged")


NOT_RUN = Result(status="stopped")
"""The result of a folder that has none yet."""
