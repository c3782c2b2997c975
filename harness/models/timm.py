"""timm's image models, by name."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from harness.errors import (
    FullKeyError,
    InputError,
    check_bool,
    describe_error,
    require_extra,
    suggest,
)
from harness.models.pretrained import Pretrained
from harness.store.schema import Config, DataInfo


class Timm(Pretrained):
    """`name` is one of timm's, a repository on the hub or a folder. `options` go to timm."""

    def __init__(self, name: str, pretrained: bool = True, **options: Any) -> None:
        require_extra("model", "timm", "timm")
        self.name, self.has_weights, self._options = (
            str(name),
            check_bool("pretrained", pretrained),
            options,
        )

    def data_defaults(self) -> dict[str, Any]:
        own = self._description["pretrained_cfg"]
        return {"mean": own["mean"], "std": own["std"], "image_size": min(own["input_size"][1:])}

    def build(self, info: DataInfo) -> nn.Module:
        import timm

        own, shape = self._description["pretrained_cfg"], info.input_shape or ()
        fitted: dict[str, Any] = {"num_classes": info.class_count}
        if not (fitted["num_classes"] or "num_classes" in self._options):
            raise FullKeyError("data.num_classes", "is required, so that the head fits the data")
        if len(shape) == 3:
            fitted["in_chans"] = shape[0]
            if own.get("fixed_input_size") and shape[1:] != tuple(own["input_size"][1:]):
                fitted["img_size"] = shape[1:]
        elif info.targets:
            raise InputError("", f"needs images, and an input is {shape}")
        self._arguments = fitted | self._options
        fresh = self.has_weights and self.kept is None
        model: nn.Module = timm.create_model(self._source, pretrained=fresh, **self._arguments)
        return model

    def describe(self, folder: Path) -> None:
        _write(folder, self._description)

    def export(
        self, model: nn.Module, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        """The config with which `timm.create_model("local-dir:...")` opens the folder."""
        source, count = self._description, self._arguments["num_classes"]
        kept = ("first_conv", "classifier", "fixed_input_size", "input_size", "mean", "std")
        seen = {"input_size": info.input_shape, "mean": info.mean, "std": info.std}
        own = {key: value for key, value in source["pretrained_cfg"].items() if key in kept}
        own |= {key: value for key, value in seen.items() if value}
        own |= {
            "num_classes": count,
            "crop_pct": 1.0,
            "crop_mode": "center",
            "interpolation": "bicubic",
        }
        arguments = {k: v for k, v in self._arguments.items() if k != "num_classes"}
        names = {"label_names": info.classes} if info.classes else {}
        _write(
            out,
            {
                "architecture": source["architecture"],
                "num_classes": count,
                **names,
                "model_args": source["model_args"] | arguments,
                "pretrained_cfg": own,
            },
        )
        return False

    @cached_property
    def _source(self) -> str:
        """The name, with the prefix by which timm tells where to look."""
        if self.kept and (self.kept / "config.json").is_file():
            return f"local-dir:{self.kept}"
        if (folder := Path(self.name).expanduser()).joinpath("config.json").is_file():
            return f"local-dir:{folder}"
        name = self.name.removeprefix("timm/")
        return f"hf-hub:{name}" if "/" in name and ":" not in name else name

    @cached_property
    def _description(self) -> dict[str, Any]:
        """In the form of timm's config.json."""
        from timm import models

        try:
            place, name = models.parse_model_name(self._source)
            if place == "local-dir":
                stored: dict[str, Any] = json.loads(Path(name, "config.json").read_bytes())
                classes = {k: stored[k] for k in ("num_classes", "label_names") if k in stored}
                own, name, arguments = (
                    stored["pretrained_cfg"] | classes,
                    stored["architecture"],
                    stored.get("model_args"),
                )
            elif place:
                own, name, arguments = models.load_model_config_from_hf(name)
            elif name in (tagged := models.list_pretrained()) or name in models.list_models():
                found = models.get_pretrained_cfg(name) or models.PretrainedCfg()
                own, name, arguments = found.to_dict(), name.partition(".")[0], {}
            else:
                hint = suggest(name, tagged)
                raise InputError("name", f"timm has no {name}. {hint if len(hint) < 200 else ''}")
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                "name", f"could not load {self.name} ({describe_error(error)})"
            ) from error
        return {"architecture": name, "model_args": arguments or {}, "pretrained_cfg": own}


def _write(folder: Path, description: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(description, indent=2), "utf-8")
