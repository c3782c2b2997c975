"""Write a Hugging Face model or its adapter, and open that again as a user would."""

from __future__ import annotations

import copy
import logging
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import describe_error, join_names
from harness.models.comparison import ExpectedOutputs, ExportMismatch, check_weights

log = logging.getLogger(__name__)

_PROBE_LENGTH = 32
_MAX_CAUSE_LENGTH = 300


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    """The model that an adapter is put on, when it is opened."""

    name: str
    revision: str | None
    is_known_to_be_runs: bool
    """Whether the run's frozen weights are this model's, as far as the run's settings show."""


@dataclass(frozen=True, kw_only=True)
class BaseChanges:
    """How a run's model differs from the published one, other than by its adapter.

    An adapter's folder has no place for any of these. A comparison would miss some of them, such as
    a window of attention that is longer than the made-up input, or the names of the classes.
    """

    has_new_tokens: bool
    ends_otherwise: bool
    """Whether another token ends an answer."""
    was_trained: bool
    settings: Sequence[str]
    """The keys under `model` that changed it."""
    has_other_classes: bool

    def refuse_any(self) -> None:
        """Raise an `ExportMismatch` for the first change, if there is one."""
        if self.has_new_tokens:
            raise ExportMismatch("it can't hold the embeddings of the added tokens")
        if self.ends_otherwise:
            raise ExportMismatch(
                "it can't hold the token that ends an answer, so it would not stop"
            )
        if self.was_trained:
            raise ExportMismatch("the base weights were trained too")
        if self.settings:
            names = join_names(f"model.{key}" for key in self.settings)
            raise ExportMismatch(f"it can't hold {names}")
        if self.has_other_classes:
            raise ExportMismatch("it can't hold the number and the names of the classes")


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """Writes a model into `folder`. It raises `ExportMismatch` if that opens as another model."""

    folder: Path
    tokenizer: Any
    """It is written beside the model, unless it is None."""
    auto_class: Any
    """The class of transformers that opens a whole model."""
    peft_auto_class: str
    """The name of the class of peft that opens an adapter."""
    access: Mapping[str, Any]
    """The run's arguments for reaching a repository, such as its `cache_dir`."""

    def write_whole(self, model: Any) -> None:
        """Write a model that has no adapter."""
        self._write_whole(model, ExpectedOutputs(model, _logits_of_made_up_tokens))

    def write_merged(self, model: Any) -> None:
        """Merge a model's adapter into it, in place, and write the result."""
        model.float()  # half precision would round most of an adapter's small changes away
        expected = ExpectedOutputs(model, _logits_of_made_up_tokens)
        try:
            merged = _merge(model)
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise ExportMismatch(f"peft can't merge this adapter ({_quote(error)})") from error
        self._write_whole(merged, expected)

    def write_adapter_or_merged(
        self, model: Any, published: PublishedModel, changes: BaseChanges
    ) -> None:
        """Write the adapter alone if that opens as the run's model, and else the merged model."""
        try:
            changes.refuse_any()
            self._write_adapter(model, published)
            return
        except ExportMismatch as mismatch:
            log.warning(
                "the adapter is merged into the model, which %s opens. On its own it would be "
                "another model: %s",
                self.auto_class.__name__,
                mismatch,
            )
        self.write_merged(model)

    def _write_adapter(self, model: Any, published: PublishedModel) -> None:
        """Write the adapter alone. It names the published model as its base, not a run's folder."""
        model.config.name_or_path = published.name
        model.get_base_model().name_or_path = published.name
        model.active_peft_config.base_model_name_or_path = published.name
        model.active_peft_config.revision = published.revision
        self._start_folder()
        with warnings.catch_warnings(action="ignore"):
            model.save_pretrained(self.folder, save_embedding_layers=False)
            (self.folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
            try:
                opened = self._open_adapter(model, published)
            except ExportMismatch:
                raise
            except Exception as error:
                raise ExportMismatch(f"peft can't open it ({_quote(error)})") from error
        check_weights(opened, model)
        ExpectedOutputs(model, _logits_of_made_up_tokens).check(opened)

    def _write_whole(self, model: Any, expected: ExpectedOutputs) -> None:
        self._start_folder()
        model.save_pretrained(self.folder)
        try:
            opened = self.auto_class.from_pretrained(self.folder, **self._offline_access())
        except Exception as error:
            raise ExportMismatch(f"transformers can't open it ({_quote(error)})") from error
        check_weights(opened, model)
        expected.check(opened)

    def _open_adapter(self, model: Any, published: PublishedModel) -> Any:
        import peft

        auto_class = getattr(peft, self.peft_auto_class)
        dtype = model.config.dtype
        try:
            return auto_class.from_pretrained(
                str(self.folder), dtype=dtype, **self._offline_access()
            )
        except OSError as error:
            if not published.is_known_to_be_runs:
                cause = f"{published.name} is not on this machine, and may not be the run's base"
                raise ExportMismatch(cause) from error
        # The published model is not on this machine, so the run's copy of it stands in.
        return peft.PeftModel.from_pretrained(copy.deepcopy(model).unload(), str(self.folder))

    def _offline_access(self) -> dict[str, Any]:
        """An export downloads nothing."""
        return {**self.access, "local_files_only": True, "force_download": False}

    def _start_folder(self) -> None:
        """Leave only the tokenizer in the folder. It comes first, since peft reads it too."""
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(self.folder)


def _merge(model: Any) -> Any:
    """Return the base model with the adapter added to its weights."""
    # An adapter on one of two tied layers must not change the other.
    tied_layers = _layers_tied_to_embeddings(model)
    for layer in tied_layers:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied layers
        merged = model.merge_and_unload()

    if tied_layers and was_tied:
        embeddings = merged.get_input_embeddings().weight
        output_layer = merged.get_output_embeddings()
        is_still_tied = torch.equal(output_layer.weight, embeddings)
        merged.config.tie_word_embeddings = is_still_tied
        if is_still_tied:
            output_layer.weight = embeddings
    return merged


def _layers_tied_to_embeddings(model: Any) -> list[Any]:
    """Return the parts of the output layer, which peft may have wrapped, that share a weight."""
    output_layer = model.get_output_embeddings()
    if output_layer is None:
        return []
    embeddings = set(model.get_input_embeddings().parameters())
    layers = []
    for layer in output_layer.modules():
        if dict(layer.named_parameters(recurse=False)).get("weight") in embeddings:
            layers.append(layer)
    return layers


def _logits_of_made_up_tokens(model: Any) -> Tensor:
    config = model.config.get_text_config()
    max_positions = getattr(config, "max_position_embeddings", None) or _PROBE_LENGTH
    length = _PROBE_LENGTH
    if 0 < max_positions < 2 * _PROBE_LENGTH:  # some models reserve their first few positions
        length = max(1, max_positions // 2)
    tokens = torch.randint(config.vocab_size, (1, length))
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        end_token = getattr(config, "eos_token_id", None)
        if isinstance(end_token, int):  # their classifiers read the output at this token
            tokens[0, -1] = end_token
        inputs["decoder_input_ids"] = tokens
    logits: Tensor = model(**inputs, return_dict=True).logits
    return logits


def _quote(error: Exception) -> str:
    return describe_error(error)[:_MAX_CAUSE_LENGTH]
