"""Build Hugging Face's models by name, to train in full or under LoRA, and export them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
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
    join_names,
    require_extra,
    suggest,
)
from harness.models.comparison import ExportMismatch
from harness.models.hub import (
    ACCESS_ARGUMENTS,
    VERSION_ARGUMENTS,
    WEIGHTS_ARGUMENTS,
    quiet_hub_access,
    quiet_transformers,
    select_arguments,
)
from harness.models.huggingface_export import Exporter, PublishedModel
from harness.models.lora import add_lora, check_lora_settings, keep_trained_layers_in_float32
from harness.models.pretrained import Pretrained
from harness.store.schema import Config, DataInfo
from harness.system.tokenizers import load_tokenizer

log = logging.getLogger(__name__)


class _Head(NamedTuple):
    """What transformers and peft each call one choice of `model.head`."""

    auto_class: str
    peft_task_type: str | None
    peft_auto_class: str


_HEADS = {
    "causal": _Head("AutoModelForCausalLM", "CAUSAL_LM", "AutoPeftModelForCausalLM"),
    "masked": _Head("AutoModelForMaskedLM", None, "AutoPeftModel"),
    "seq2seq": _Head("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM", "AutoPeftModelForSeq2SeqLM"),
    "classification": _Head(
        "AutoModelForSequenceClassification", "SEQ_CLS", "AutoPeftModelForSequenceClassification"
    ),
    "token_classification": _Head(
        "AutoModelForTokenClassification", "TOKEN_CLS", "AutoPeftModelForTokenClassification"
    ),
}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_ORIGIN_FILE = "origin.txt"
"""A file in a run's `base/`. Its lines are the model's name, and then its untrained weights."""

_MAX_DEFAULT_LENGTH = 1024
_TENSOR_ALIGNMENT_BYTES = 64


class HuggingFace(Pretrained):
    """A pretrained model of Hugging Face's transformers. `name` is a hub repository or a folder.

    `head` is `causal`, `masked`, `seq2seq`, `classification` or `token_classification`. If `lora`
    gives a rank `r`, only a LoRA adapter is trained: it may also give `alpha`, `dropout` and peft's
    other settings. `dtype` is that of the weights that LoRA keeps frozen. `options` are the hub's
    arguments, such as `revision`, `subfolder`, `token`, `cache_dir` and `trust_remote_code`, or
    else replace values of its config.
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
        # Left to itself, transformers would ask at the terminal whether to run a model's code.
        self._access = {"trust_remote_code": False} | select_arguments(options, ACCESS_ARGUMENTS)
        check_bool("trust_remote_code", self._access["trust_remote_code"])
        # A revision or a subfolder such as 2024 is a name, though YAML reads it as a number.
        version = select_arguments(options, VERSION_ARGUMENTS)
        self._version = {key: str(value) for key, value in version.items()}
        self._weights_arguments = select_arguments(options, WEIGHTS_ARGUMENTS)
        hub_keys = (*ACCESS_ARGUMENTS, *VERSION_ARGUMENTS, *WEIGHTS_ARGUMENTS)
        self._config_overrides = {key: options[key] for key in options if key not in hub_keys}
        self.stores_frozen_once = bool(self._lora)

        # `build` learns these from the model, for `describe` and `export`.
        self._published_use_cache = True
        self._untrained_weights: list[str] = []
        self._generation_config: Any = None
        self._model_with_own_code: Any = None

    def data_defaults(self) -> dict[str, Any]:
        """Return the model's tokenizer, the size of its vocabulary, and a length that it takes."""
        text_config = self._config.get_text_config()
        max_positions = getattr(text_config, "max_position_embeddings", None)
        return {
            "tokenizer": self._source,
            "tokenizer_loader": self._load_tokenizer,
            "vocab_size": getattr(text_config, "vocab_size", None),
            "max_length": min(_MAX_DEFAULT_LENGTH, max_positions or _MAX_DEFAULT_LENGTH),
        }

    def build(self, info: DataInfo) -> nn.Module:
        """Return the model in train mode, or refuse data that it could not learn from."""
        config = copy.deepcopy(self._config)
        if info.targets == "tokens":
            self._check_token_data(config, info)
        elif self._classifies:
            self._fit_labels(config, info)
        # The cache of keys and values only serves generation. `export` puts the setting back.
        self._published_use_cache = getattr(config, "use_cache", True)
        config.use_cache = False

        seed = torch.initial_seed()
        with quiet_hub_access(self.name):
            if self._builds_from_run:
                model, self._untrained_weights = self._build_from_run(config)
            else:
                model, self._untrained_weights = self._load_published(config)
        self._generation_config = getattr(model, "generation_config", None)
        if model.is_remote_code():
            self._model_with_own_code = model
        if self._activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})

        # The two ways to build draw differently, and the adapter must start the same after both.
        reseed(seed, "lora")
        if self._lora:
            task_type = _HEADS[self._head].peft_task_type
            model = add_lora(model, self._lora, task_type, self._untrained_weights)
            if not self.trains_in_model_dtype:
                keep_trained_layers_in_float32(model)
        return model.train()  # type: ignore[no-any-return]

    def describe(self, folder: Path) -> None:
        """Write the model's configs, its tokenizer and its origin, so the run needs no hub."""
        from transformers.dynamic_module_utils import custom_object_save

        with quiet_hub_access(self.name):
            self._config.save_pretrained(folder)
            if self._generation_config:
                with suppress(ValueError):  # settings that transformers loads and refuses to save
                    self._generation_config.save_pretrained(folder)
            if self._model_with_own_code is not None:
                custom_object_save(self._model_with_own_code, folder)
            with suppress(InputError):  # a model for token shards may have no tokenizer
                self._load_tokenizer(self._source).save_pretrained(folder)
        lines = [self._original_name(), *self._untrained_weights]
        (folder / _ORIGIN_FILE).write_text("\n".join(lines), "utf-8")

    def export(
        self, model: Any, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        """Write the tokenizer and the model, or only its adapter if that gives the same model."""
        model.config.use_cache = self._published_use_cache
        with quiet_transformers():
            exporter = Exporter(
                folder=out,
                tokenizer=self._tokenizer_to_export(config),
                auto_class=self._auto_class,
                peft_auto_class=_HEADS[self._head].peft_auto_class,
                access=self._access,
            )
            if not self._lora:
                exporter.write_whole(model)
                return True
            try:
                self._check_adapter_can_hold(model, base_is_intact)
                exporter.write_adapter(model, self._published_model(config))
                return True
            except ExportMismatch as mismatch:
                log.warning(
                    "the adapter is merged into the model, which %s opens. On its own it would be "
                    "another model: %s",
                    _HEADS[self._head].auto_class,
                    mismatch,
                )
            exporter.write_merged(model)
        return True

    @property
    def _auto_class(self) -> Any:
        import transformers

        return getattr(transformers, _HEADS[self._head].auto_class)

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

    @property
    def _source_arguments(self) -> dict[str, Any]:
        """The hub's arguments for `_source`. A run's folder holds just the version that it used."""
        return self._access if self._builds_from_run else self._access | self._version

    @cached_property
    def _config(self) -> Any:
        """The model's config, with the user's overrides."""
        from transformers import AutoConfig

        with quiet_hub_access(self.name):
            config, unused = AutoConfig.from_pretrained(
                self._source,
                **self._source_arguments,
                **self._config_overrides,
                return_unused_kwargs=True,
            )
        unknown_keys = [key for key in self._config_overrides if key in unused]
        if unknown_keys:
            hint = suggest(unknown_keys[0], config.to_dict())
            raise InputError(unknown_keys[0], f"is not in this model's config. {hint}")
        return config

    def _load_tokenizer(self, name: str) -> Any:
        """Load a tokenizer. Only the model's own is of the model's revision and subfolder."""
        is_the_models = name == self.name or str(Path(name).expanduser().absolute()) == self.name
        if is_the_models:
            return load_tokenizer(name, **self._access, **self._version)
        return load_tokenizer(name, **self._access)

    def _fit_labels(self, config: Any, info: DataInfo) -> None:
        """Give a classifier's config the data's classes, unless the user has set its labels."""
        if "num_labels" in self._config_overrides:
            return
        if info.class_count:
            config.num_labels = info.class_count
        has_names = info.classes and len(info.classes) == config.num_labels
        if has_names and "id2label" not in self._config_overrides:
            config.id2label = dict(enumerate(info.classes or ()))
            config.label2id = {name: index for index, name in config.id2label.items()}

    def _original_name(self) -> str:
        """Return the model's name, as it was resolved where the run began."""
        if self._builds_from_run:
            return self._read_origin_file()[0]
        return self.name

    def _read_origin_file(self) -> list[str]:
        return Path(self._source, _ORIGIN_FILE).read_text("utf-8").splitlines()

    def _build_from_run(self, config: Any) -> tuple[Any, list[str]]:
        """Return a model for a run's weights to be loaded into, and those that began untrained."""
        from transformers import GenerationConfig

        # Random weights, not empty ones: the task tries the model before the run's are loaded.
        model = self._auto_class.from_config(
            config, dtype=self._dtype, trust_remote_code=self._access["trust_remote_code"]
        )
        with suppress(OSError):  # not every model has one
            model.generation_config = GenerationConfig.from_pretrained(self._source)
        _, *untrained_weights = self._read_origin_file()
        return model, untrained_weights

    def _load_published(self, config: Any) -> tuple[Any, list[str]]:
        """Return the model with its published weights, and the names of those that they lack."""
        model, loading_info = self._auto_class.from_pretrained(
            self.name,
            config=config,
            dtype=self._dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=self._classifies,
            **self._source_arguments,
            **self._weights_arguments,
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

    def _tokenizer_to_export(self, config: Config) -> Any:
        """Return the tokenizer that the run used. A model for token shards may have none."""
        name = config["data"].get("tokenizer")
        # The run's folder has a copy of the model's own.
        if name and name != config["model"]["name"]:
            return self._load_tokenizer(str(name))
        with suppress(InputError):
            return self._load_tokenizer(self._source)
        return None

    def _check_adapter_can_hold(self, model: Any, base_is_intact: bool) -> None:
        """Raise an `ExportMismatch` for whatever an adapter's folder has no place for.

        A comparison would miss some of it, such as a window of attention that is longer than the
        made-up input, or the names of the classes.
        """
        if not base_is_intact:
            raise ExportMismatch("the base weights were trained too")
        # Dropout, whatever a config calls it, is off in a model that is being used.
        keys = [key for key in self._config_overrides if "drop" not in key]
        keys += [key for key in self._version if key != "revision"]
        keys += [key for key in self._weights_arguments if key == "variant"]
        if keys:
            names = join_names(f"model.{key}" for key in keys)
            raise ExportMismatch(f"it can't hold {names}")
        if self._classifies and model.config.id2label != self._config.id2label:
            raise ExportMismatch("it can't hold the number and the names of the classes")

    def _published_model(self, config: Config) -> PublishedModel:
        return PublishedModel(
            name=self._original_name(),
            revision=self._version.get("revision"),
            is_known_to_be_runs=not config.get("init_from"),
        )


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
