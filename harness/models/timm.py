"""Build timm's image models by name, and export them in timm's format."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import (
    FullKeyError,
    InputError,
    check_bool,
    describe_error,
    require_extra,
    suggest,
)
from harness.models.comparison import ExpectedOutputs, ExportMismatch, check_weights
from harness.models.pretrained import Pretrained
from harness.store.schema import Config, DataInfo
from harness.store.settings import as_list

log = logging.getLogger(__name__)

_EXPORTED_SETTINGS = ("first_conv", "classifier", "fixed_input_size", "input_size", "mean", "std")
"""The keys of timm's `pretrained_cfg` that an export keeps, unless the data sets them."""

_LOADING_ARGUMENTS = ("cache_dir", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")
"""The arguments of `timm.create_model` that say where weights are, and not what the model is."""

_MAX_HINT_LENGTH = 200
"""A hint this long lists all of timm's models, which helps nobody."""


class Timm(Pretrained):
    """An image model from timm, with a head that fits the data.

    `name` is one of timm's names, a repository on the hub, or a folder. The model starts from its
    published weights, unless `pretrained` is false. `options` go to `timm.create_model`.
    """

    def __init__(self, name: str, pretrained: bool = True, **options: Any) -> None:
        require_extra("model", "timm", "timm")
        self.name = str(name)
        self.has_weights = check_bool("pretrained", pretrained)
        self._options = options
        # What `build` passed to timm, for `export`.
        self._build_arguments: dict[str, Any] = {}

    def data_defaults(self) -> dict[str, Any]:
        """Return the normalisation and the image size that the model was trained with."""
        pretrained_cfg = self._config["pretrained_cfg"]
        return {
            "mean": pretrained_cfg["mean"],
            "std": pretrained_cfg["std"],
            "image_size": min(pretrained_cfg["input_size"][1:]),
        }

    def build(self, info: DataInfo) -> nn.Module:
        """Return the model, fitted to the data's classes, channels and image size."""
        import timm

        self._build_arguments = self._arguments_for_data(info) | self._options
        needs_published_weights = self.has_weights and self.base_folder is None
        model: Any = timm.create_model(
            self._source, pretrained=needs_published_weights, **self._build_arguments
        )
        # timm keeps a head that has the right number of outputs, whatever they stood for.
        labels = tuple(self._config["pretrained_cfg"].get("label_names") or ())
        has_kept_head = needs_published_weights and len(labels) == info.class_count
        if has_kept_head and info.has_other_classes(replace(info, classes=labels)):
            self._reset_head(model)
        _check_patches_fit(model, info)
        return cast(nn.Module, model)

    def _reset_head(self, model: nn.Module) -> None:
        heads = as_list(self._config["pretrained_cfg"]["classifier"])
        for name in heads:
            cast(nn.Linear, model.get_submodule(name)).reset_parameters()
        self.untrained_weights = heads
        log.info("%s has other classes than the data, so it gets a new head", self.name)

    def describe(self, folder: Path) -> None:
        """Write the published model's config.json, so that the run needs no hub."""
        _write_config(folder, self._config)

    def export(
        self, model: nn.Module, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        """Write the folder that `timm.create_model("local-dir:...")` opens."""
        import timm

        exported = self._exported_config(info)
        _write_config(out, exported)
        weights = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
        save_file(weights, out / "model.safetensors", {"format": "pt"})

        def forward(classifier: nn.Module) -> Tensor:
            outputs: Tensor = classifier(torch.randn(1, *exported["pretrained_cfg"]["input_size"]))
            return outputs

        try:
            opened = timm.create_model(f"local-dir:{out}", pretrained=True)
        except Exception as error:
            raise ExportMismatch(f"timm can't open it ({describe_error(error)})") from error
        check_weights(opened, model)
        ExpectedOutputs(model, forward).check(opened)
        return True

    def _exported_config(self, info: DataInfo) -> dict[str, Any]:
        model_args = dict(self._build_arguments)
        for key in _LOADING_ARGUMENTS:
            model_args.pop(key, None)
        num_classes = model_args.pop("num_classes")
        exported = {"architecture": self._config["architecture"], "num_classes": num_classes}
        if info.classes:
            exported["label_names"] = info.classes
        exported["model_args"] = self._config["model_args"] | model_args
        exported["pretrained_cfg"] = self._exported_pretrained_cfg(info, num_classes)
        return exported

    def _arguments_for_data(self, info: DataInfo) -> dict[str, Any]:
        """Return the arguments of `timm.create_model` that the data decides."""
        pretrained_cfg = self._config["pretrained_cfg"]
        if not info.class_count and "num_classes" not in self._options:
            raise FullKeyError("data.num_classes", "is required, so that the head fits the data")
        arguments: dict[str, Any] = {"num_classes": info.class_count}

        shape = info.input_shape or ()
        if len(shape) == 3:
            arguments["in_chans"] = shape[0]
            image_size = shape[1:]
            has_fixed_size = pretrained_cfg.get("fixed_input_size")
            if has_fixed_size and image_size != tuple(pretrained_cfg["input_size"][1:]):
                arguments["img_size"] = image_size
        elif info.targets:  # otherwise the data is the user's own, and its inputs are unknown
            raise InputError("", f"needs images, and an input is {shape}")
        return arguments

    def _exported_pretrained_cfg(self, info: DataInfo, num_classes: int) -> dict[str, Any]:
        """Return the settings with which timm prepares an image just as the run did."""
        published = self._config["pretrained_cfg"]
        settings = {key: value for key, value in published.items() if key in _EXPORTED_SETTINGS}
        if info.input_shape:
            settings["input_size"] = info.input_shape
        if info.mean:
            settings["mean"] = info.mean
        if info.std:
            settings["std"] = info.std
        settings["num_classes"] = num_classes
        settings["crop_pct"] = 1.0
        settings["crop_mode"] = "center"
        settings["interpolation"] = "bicubic"
        return settings

    @cached_property
    def _source(self) -> str:
        """The model's name, with the prefix by which timm tells where to look."""
        if self.base_folder and (self.base_folder / "config.json").is_file():
            return f"local-dir:{self.base_folder}"
        folder = Path(self.name).expanduser()
        if (folder / "config.json").is_file():
            return f"local-dir:{folder}"
        # Without a revision, a repository of timm's own is one of its names.
        name = self.name if "@" in self.name else self.name.removeprefix("timm/")
        if "/" in name and ":" not in name:
            return f"hf-hub:{name}"
        return name

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The published model's description, in the form of timm's config.json."""
        from timm import models

        try:
            prefix, name = models.parse_model_name(self._source)
            if prefix == "local-dir":
                return _config_from_folder(Path(name))
            if prefix:
                pretrained_cfg, architecture, model_args = models.load_model_config_from_hf(
                    name, cache_dir=self._options.get("cache_dir")
                )
                return _make_config(architecture, model_args, pretrained_cfg)
            return _config_from_registry(name)
        except InputError:
            raise
        except Exception as error:
            cause = describe_error(error)
            raise InputError("name", f"could not load {self.name} ({cause})") from error


def _check_patches_fit(model: Any, info: DataInfo) -> None:
    """Refuse a size of image that a vision transformer's patches don't divide, unless it pads."""
    embedding = getattr(model, "patch_embed", None)
    patch_size = getattr(embedding, "patch_size", None)
    shape = info.input_shape or ()
    if not isinstance(patch_size, tuple) or len(shape) != 3:
        return
    is_divided = not any(side % patch for side, patch in zip(shape[1:], patch_size, strict=False))
    if not (is_divided or getattr(embedding, "dynamic_img_pad", False)):
        cause = f"is {shape[1]} by {shape[2]}, and must be a multiple of the model's patch size"
        raise FullKeyError("data.image_size", f"{cause}, {patch_size[0]}")


def _config_from_folder(folder: Path) -> dict[str, Any]:
    stored = json.loads((folder / "config.json").read_bytes())
    class_settings = {key: stored[key] for key in ("num_classes", "label_names") if key in stored}
    pretrained_cfg = stored["pretrained_cfg"] | class_settings
    return _make_config(stored["architecture"], stored.get("model_args"), pretrained_cfg)


def _config_from_registry(name: str) -> dict[str, Any]:
    """Look up one of timm's own names, with or without the tag of a set of weights."""
    from timm import models

    tagged_names = models.list_pretrained()
    if name not in tagged_names and name not in models.list_models():
        hint = suggest(name, tagged_names)
        if len(hint) >= _MAX_HINT_LENGTH:
            hint = ""
        raise InputError("name", f"timm has no {name}. {hint}")
    pretrained_cfg = models.get_pretrained_cfg(name) or models.PretrainedCfg()
    architecture = name.partition(".")[0]
    return _make_config(architecture, None, pretrained_cfg.to_dict())


def _make_config(
    architecture: str, model_args: dict[str, Any] | None, pretrained_cfg: dict[str, Any]
) -> dict[str, Any]:
    return {
        "architecture": architecture,
        "model_args": model_args or {},
        "pretrained_cfg": pretrained_cfg,
    }


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
