"""Build Hugging Face's models by name, to train in full or under LoRA, and export them."""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engine.randomness import reseed
from harness.errors import (
    FullKeyError,
    InputError,
    check_bool,
    check_choice,
    describe_error,
    join_names,
    require_extra,
    suggest,
)
from harness.models.lora import add_lora, check_lora_settings
from harness.models.pretrained import Pretrained
from harness.store.schema import Config, DataInfo
from harness.system.tokenizers import load_tokenizer

log = logging.getLogger(__name__)


class _Head(NamedTuple):
    """What transformers and peft each call one choice of `model.head`."""

    auto_class: str
    peft_task_type: str | None


_HEADS = {
    "causal": _Head("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked": _Head("AutoModelForMaskedLM", None),
    "seq2seq": _Head("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": _Head("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token_classification": _Head("AutoModelForTokenClassification", "TOKEN_CLS"),
}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_ORIGIN_FILE = "origin.txt"
"""A file in a run's `base/`. Its lines are the model's name, and then its untrained weights."""

_MAX_DEFAULT_LENGTH = 1024
_TENSOR_ALIGNMENT_BYTES = 64
_MAX_CAUSE_LENGTH = 400


class HuggingFace(Pretrained):
    """A pretrained model of Hugging Face's transformers. `name` is a hub repository or a folder.

    `head` is `causal`, `masked`, `seq2seq`, `classification` or `token_classification`, and `dtype`
    is that of the weights. If `lora` gives a rank `r`, only a LoRA adapter is trained: it may also
    give `alpha`, `dropout` and peft's other settings. `options` replace values of its config.
    """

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
        self._head = check_choice("head", head, _HEADS)
        self._dtype = _DTYPES[check_choice("dtype", dtype, _DTYPES)]
        self._activation_checkpointing = check_bool(
            "activation_checkpointing", activation_checkpointing
        )
        self._lora = check_lora_settings(lora)
        self._config_overrides = options
        self.stores_frozen_once = bool(self._lora)

        # `build` learns these from the model, for `describe` and `export`.
        self._published_use_cache = True
        self._untrained_weights: list[str] = []
        self._generation_config: Any = None

    def data_defaults(self) -> dict[str, Any]:
        """Return the model's tokenizer, the size of its vocabulary, and a length that it takes."""
        text_config = self._config.get_text_config()
        max_positions = getattr(text_config, "max_position_embeddings", None)
        return {
            "tokenizer": self._source,
            "vocab_size": getattr(text_config, "vocab_size", None),
            "max_length": min(_MAX_DEFAULT_LENGTH, max_positions or _MAX_DEFAULT_LENGTH),
        }

    def build(self, info: DataInfo) -> nn.Module:
        """Return the model in train mode, or refuse data that it could not learn from."""
        import transformers

        config = copy.deepcopy(self._config)
        auto_class = getattr(transformers, _HEADS[self._head].auto_class)
        if info.targets == "tokens":
            self._check_token_data(config, info)
        elif self._classifies and info.class_count and "num_labels" not in self._config_overrides:
            config.num_labels = info.class_count
        # The cache of keys and values only serves generation. `export` puts the setting back.
        self._published_use_cache = getattr(config, "use_cache", True)
        config.use_cache = False

        seed = torch.initial_seed()
        with _quiet_hub_access(self.name):
            if self._builds_from_run:
                model, self._untrained_weights = self._build_from_run(auto_class, config)
            else:
                model, self._untrained_weights = self._load_published(auto_class, config)
        self._generation_config = getattr(model, "generation_config", None)
        if self._activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})

        # The two ways to build draw differently, and the adapter must start the same after both.
        reseed(seed, "lora")
        if self._lora:
            task_type = _HEADS[self._head].peft_task_type
            model = add_lora(model, self._lora, task_type, self._untrained_weights)
        return model.train()  # type: ignore[no-any-return]

    def describe(self, folder: Path) -> None:
        """Write the model's configs, its tokenizer and its origin, so the run needs no hub."""
        with _quiet_hub_access(self.name):
            self._config.save_pretrained(folder)
            if self._generation_config:
                with suppress(ValueError):  # settings that transformers loads and refuses to save
                    self._generation_config.save_pretrained(folder)
            _copy_tokenizer(self._source, folder)
        lines = [self._original_name(), *self._untrained_weights]
        (folder / _ORIGIN_FILE).write_text("\n".join(lines), "utf-8")

    def export(
        self, model: Any, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        """Write the tokenizer and the model, or only its adapter if nothing else was trained."""
        model.config.use_cache = self._published_use_cache
        with _quiet_hub_access(self.name):
            if not self._lora:
                model.save_pretrained(out)
            elif base_is_intact:
                self._save_adapter(model, out)
            else:
                log.warning("the base weights changed too, so the adapter is merged into them")
                model.merge_and_unload().save_pretrained(out)
            _copy_tokenizer(config["data"].get("tokenizer") or self._source, out)
        return True

    @property
    def _classifies(self) -> bool:
        return self._head in ("classification", "token_classification")

    @cached_property
    def _builds_from_run(self) -> bool:
        """Whether a run's `base/` folder has all that is needed, so the published model is not."""
        if self.base_folder is None:
            return False
        needed_files = ["config.json", _ORIGIN_FILE]
        if self.stores_frozen_once:
            needed_files.append("frozen.safetensors")
        return all((self.base_folder / name).is_file() for name in needed_files)

    @property
    def _source(self) -> str:
        """The folder or repository that the configs and the tokenizer are read from."""
        return str(self.base_folder) if self._builds_from_run else self.name

    @cached_property
    def _config(self) -> Any:
        """The model's config, with the user's overrides."""
        from transformers import AutoConfig

        with _quiet_hub_access(self.name):
            config, unused = AutoConfig.from_pretrained(
                self._source, **self._config_overrides, return_unused_kwargs=True
            )
        unknown_keys = [key for key in self._config_overrides if key in unused]
        if unknown_keys:
            hint = suggest(unknown_keys[0], config.to_dict())
            raise InputError(unknown_keys[0], f"is not in this model's config. {hint}")
        return config

    def _original_name(self) -> str:
        """Return the model's name, as it was resolved where the run began."""
        if self._builds_from_run:
            return self._read_origin_file()[0]
        return self.name

    def _read_origin_file(self) -> list[str]:
        return Path(self._source, _ORIGIN_FILE).read_text("utf-8").splitlines()

    def _build_from_run(self, auto_class: Any, config: Any) -> tuple[Any, list[str]]:
        """Return a model for a run's weights to be loaded into, and those that began untrained."""
        from transformers import GenerationConfig

        # Random weights, not empty ones: the task tries the model before the run's are loaded.
        model = auto_class.from_config(config, dtype=self._dtype)
        with suppress(OSError):  # not every model has one
            model.generation_config = GenerationConfig.from_pretrained(self._source)
        _, *untrained_weights = self._read_origin_file()
        return model, untrained_weights

    def _load_published(self, auto_class: Any, config: Any) -> tuple[Any, list[str]]:
        """Return the model with its published weights, and the names of those that they lack."""
        model, loading_info = auto_class.from_pretrained(
            self.name,
            config=config,
            dtype=self._dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=self._classifies,
        )
        _align_tensors(model)
        resized = {name for name, *_shapes in loading_info["mismatched_keys"]}
        untrained_weights = sorted(resized.union(loading_info["missing_keys"]))
        if untrained_weights:
            log.info("not in %s, and so untrained: %s", self.name, join_names(untrained_weights))
        return model, untrained_weights

    def _check_token_data(self, config: Any, info: DataInfo) -> None:
        """Refuse next-token data that this model could cheat on, or could not read."""
        if self._head != "causal" or _sees_later_tokens(config):
            raise InputError(
                "head" if self._head != "causal" else "name",
                "this data is for a causal language model, and any other sees the tokens that it "
                "should predict. Give it its own batches, with data=dataset task=own_loss",
            )
        if info.tokens_are_bytes:
            raise FullKeyError(
                "data",
                "gives bytes, and this model reads its tokenizer's tokens. "
                "Use data=jsonl or tokens",
            )
        text_config = config.get_text_config()
        if info.class_count > text_config.vocab_size:
            raise FullKeyError(
                "data",
                f"has tokens up to {info.class_count - 1}, and the model knows "
                f"{text_config.vocab_size}",
            )
        max_positions = getattr(text_config, "max_position_embeddings", None)
        if max_positions and info.input_shape and info.input_shape[0] > max_positions:
            raise FullKeyError(
                "data",
                f"has {info.input_shape[0]} tokens an example, and the model takes {max_positions}",
            )

    def _save_adapter(self, model: Any, out: Path) -> None:
        """Write the adapter alone. It names the published model as its base, not a run's folder."""
        base_name = self._original_name()
        model.config.name_or_path = base_name
        model.get_base_model().name_or_path = base_name
        model.active_peft_config.base_model_name_or_path = base_name
        model.save_pretrained(out, save_embedding_layers=False)
        (out / "README.md").unlink(missing_ok=True)  # peft's model card, with nothing filled in


def _sees_later_tokens(config: Any) -> bool:
    """Return whether the model has an encoder, such as BERT's, that attends in both directions."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_masked_model = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if is_masked_model and not getattr(config, "is_decoder", False):
        return True
    return bool(config.is_encoder_decoder)


def _align_tensors(model: nn.Module) -> None:
    """Copy each tensor that is unaligned as it lies in the file: a BLAS rounds those otherwise."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.data_ptr() % _TENSOR_ALIGNMENT_BYTES != 0:
            tensor.data = tensor.data.clone()


@contextmanager
def _quiet_hub_access(name: str) -> Iterator[None]:
    """Silence transformers, and refuse the model `name` if that fails to load it.

    A download still shows its progress bar in a terminal.
    """
    from huggingface_hub.utils import enable_progress_bars as enable_download_bars
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if had_bars and sys.stderr.isatty():
        enable_download_bars()
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # a disk's error, not the hub's
            raise
        cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
        raise InputError("name", f"could not load {name} ({cause})") from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


def _copy_tokenizer(source: str, folder: Path) -> None:
    with suppress(InputError):  # a model for token shards may have none
        load_tokenizer(source).save_pretrained(folder)
