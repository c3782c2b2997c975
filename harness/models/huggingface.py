"""Hugging Face's models by name, whole or under peft's LoRA."""

from __future__ import annotations

import copy
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.engine.randomness import reseed
from harness.errors import (
    FullKeyError,
    InputError,
    check_bool,
    check_choice,
    check_float,
    check_int,
    describe_error,
    join_names,
    prefix_keys,
    require_extra,
    suggest,
)
from harness.models.pretrained import Pretrained
from harness.store.schema import Config, DataInfo
from harness.system.tokenizers import load_tokenizer

log = logging.getLogger(__name__)

_HEADS = {
    "causal": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked": ("AutoModelForMaskedLM", None),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token_classification": ("AutoModelForTokenClassification", "TOKEN_CLS"),
}
_ORIGIN = "origin.txt"


class HuggingFace(Pretrained):
    """`name` is a repository on the hub, or a folder. `options` replace values of its config."""

    def __init__(
        self,
        name: str,
        head: str = "causal",
        dtype: str = "float32",
        lora: Mapping[str, Any] | None = None,
        activation_checkpointing: bool = False,
        **options: Any,
    ) -> None:
        require_extra("model", "transformers", "huggingface")
        folder = Path(str(name)).expanduser()
        self.name = str(folder.absolute() if folder.is_dir() else name)
        self._head, self._options = check_choice("head", head, _HEADS), options
        self._dtype = getattr(
            torch, check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
        )
        self._checkpointing = check_bool("activation_checkpointing", activation_checkpointing)
        if lora is not None and not isinstance(lora, Mapping):
            raise InputError("lora", "is a section. To use LoRA, give its rank: model.lora.r=8")
        self._lora = {key: value for key, value in (lora or {}).items() if value is not None}
        self.stores_frozen_once = "r" in self._lora
        if self._lora:
            require_extra("model.lora", "peft", "huggingface")
            if "r" not in self._lora:
                raise InputError(
                    f"lora.{next(iter(self._lora))}", "has no effect without model.lora.r"
                )

    def data_defaults(self) -> dict[str, Any]:
        text = self._config.get_text_config()
        longest = min(1024, getattr(text, "max_position_embeddings", None) or 1024)
        return {
            "tokenizer": self._source,
            "vocab_size": getattr(text, "vocab_size", None),
            "max_length": longest,
        }

    def build(self, info: DataInfo) -> nn.Module:
        import transformers

        config, kind = copy.deepcopy(self._config), getattr(transformers, _HEADS[self._head][0])
        self._fit_to_data(config, info)
        self._cached, config.use_cache = getattr(config, "use_cache", True), False
        seed, new = torch.initial_seed(), list[str]()
        with _loading(self.name):
            if self._is_kept:
                # Random weights, not empty ones: the task tries it before the run's are loaded.
                model = kind.from_config(config, dtype=self._dtype)
                with suppress(OSError):
                    model.generation_config = transformers.GenerationConfig.from_pretrained(
                        self._source
                    )
                _, *new = Path(self._source, _ORIGIN).read_text("utf-8").splitlines()
            else:
                model, found = kind.from_pretrained(
                    self.name,
                    config=config,
                    dtype=self._dtype,
                    output_loading_info=True,
                    ignore_mismatched_sizes=self._head.endswith("classification"),
                )
                new = sorted(
                    {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
                )
                for tensor in (*model.parameters(), *model.buffers()):
                    if tensor.data_ptr() % 64:  # as it lies in the file: a BLAS rounds otherwise
                        tensor.data = tensor.data.clone()
                if new:
                    log.info("not in %s, and so untrained: %s", self.name, join_names(new))
        self._new, self._generation = new, getattr(model, "generation_config", None)
        if self._checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        reseed(seed, "lora")
        return (self._adapted(model) if self._lora else model).train()  # type: ignore[no-any-return]

    def describe(self, folder: Path) -> None:
        with _loading(self.name):
            self._config.save_pretrained(folder)
            if self._generation:
                with suppress(ValueError):  # settings that transformers loads and refuses to save
                    self._generation.save_pretrained(folder)
            _copy_tokenizer(self._source, folder)
        (folder / _ORIGIN).write_text("\n".join([self._origin, *self._new]), "utf-8")

    def export(
        self, model: Any, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        model.config.use_cache = self._cached
        with _loading(self.name):
            if self._lora and base_is_intact:
                model.config.name_or_path = model.get_base_model().name_or_path = self._origin
                model.active_peft_config.base_model_name_or_path = self._origin
                model.save_pretrained(out, save_embedding_layers=False)
                (out / "README.md").unlink(missing_ok=True)  # a form, with nothing filled in
            else:
                if self._lora:
                    log.warning("the base weights changed too, so the adapter is merged into them")
                (model.merge_and_unload() if self._lora else model).save_pretrained(out)
            _copy_tokenizer(config["data"].get("tokenizer") or self._source, out)
        return True

    @cached_property
    def _is_kept(self) -> bool:
        needed = ["config.json", _ORIGIN, *["frozen.safetensors"] * self.stores_frozen_once]
        return self.kept is not None and all((self.kept / name).is_file() for name in needed)

    @property
    def _source(self) -> str:
        return str(self.kept) if self._is_kept else self.name

    @property
    def _origin(self) -> str:
        """The name, as it was resolved where the run began."""
        return (
            Path(self._source, _ORIGIN).read_text("utf-8").splitlines()[0]
            if self._is_kept
            else self.name
        )

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        with _loading(self.name):
            config, unknown = AutoConfig.from_pretrained(
                self._source, **self._options, return_unused_kwargs=True
            )
        for key in unknown.keys() & self._options.keys():
            raise InputError(
                key, f"is not in this model's config. {suggest(key, config.to_dict())}"
            )
        return config

    def _fit_to_data(self, config: Any, info: DataInfo) -> None:
        import transformers

        text, count = config.get_text_config(), info.class_count
        if info.targets != "tokens":
            if (
                self._head.endswith("classification")
                and count
                and "num_labels" not in self._options
            ):
                config.num_labels = count
            return
        encodes = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        if self._head != "causal" or encodes or config.is_encoder_decoder:
            raise InputError(
                "head" if self._head != "causal" else "name",
                "this data is for a causal language model, and any other sees the tokens that it "
                "should predict. Give it its own batches, with data=dataset task=own_loss",
            )
        if info.tokens_are_bytes:
            cause = (
                "gives bytes, and this model reads its tokenizer's tokens. Use data=jsonl or tokens"
            )
            raise FullKeyError("data", cause)
        if count > text.vocab_size:
            raise FullKeyError(
                "data", f"has tokens up to {count - 1}, and the model knows {text.vocab_size}"
            )
        longest = getattr(text, "max_position_embeddings", None)
        if longest and info.input_shape and info.input_shape[0] > longest:
            cause = f"has {info.input_shape[0]} tokens an example, and the model takes {longest}"
            raise FullKeyError("data", cause)

    def _adapted(self, model: nn.Module) -> Any:
        import peft

        own = dict(self._lora)
        with prefix_keys("lora"):
            rank = check_int("r", own.pop("r"))
            alpha, dropout = (
                check_float("alpha", own.pop("alpha", rank), strict=True),
                check_float("dropout", own.pop("dropout", 0), 0, 1),
            )
        # Layers that the published weights lack must be trained, and exported with the adapter.
        new = sorted({name.rpartition(".")[0] for name in self._new}) or None
        own = {"task_type": _HEADS[self._head][1], "modules_to_save": new} | own
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
            try:
                config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, **own)
                return peft.get_peft_model(model, config)
            except (TypeError, ValueError) as error:
                raise InputError("lora", describe_error(error)[:400]) from error


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """No reports or bars, but for a download's in a terminal."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging as theirs

    level, bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    if bars and sys.stderr.isatty():
        enable_progress_bars()
    try:
        yield
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):  # a disk's, not the hub's
            raise
        raise InputError(
            "name", f"could not load {name} ({describe_error(error)[:400]})"
        ) from error
    finally:
        theirs.set_verbosity(level)
        if bars:
            theirs.enable_progress_bar()


def _copy_tokenizer(source: str, folder: Path) -> None:
    with suppress(InputError):  # a model for token shards may have none
        load_tokenizer(source).save_pretrained(folder)
