"""List what a stored config or launch would have this process run, beyond the shipped options.

Each list is of what is not known to be harmless, and nothing is imported to make it.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.store.schema import Config, Launch
from harness.store.secrets import unresolved_keys, withhold_secrets
from harness.store.settings import leaves

# Only a class that one of these packages exports begins with a capital. A longer name could reach
# anything that a module imports, as `harness.store.folder.yaml.unsafe_load` does.
_SHIPPED_TARGET = re.compile(
    r"(harness\.(data|hooks|models|optim|schedules|tasks)|torch\.optim(\.lr_scheduler)?"
    r"|schedulefree)\.[A-Z]\w*|harness\.models\.from_torchvision"
)
# With one of these, transformers, peft or timm imports code or opens a pickle.
_KEYS_THAT_LOAD_CODE = (
    "trust_remote_code",
    "allow_all_kernels",
    "use_kernels",
    "kernel_config",
    "megatron_config",
    "megatron_core",
    "checkpoint_path",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
)
_HUB_TOKEN_KEYS = ("model.token", "data.token")
"""These go to the hub alone, so they may be read from the environment."""

_RESOLVER = re.compile(r"\$\{([^:}]*):|\$\{[^}]*\$\{")  # a nested name could spell any resolver
_HARMLESS_RESOLVERS = ("oc.env", "now", "run_name")
_TARGET_IN_OVERRIDE = re.compile(r"""_target_\s*[=:]\s*['"]?([^'"}\s]*?)['"]?(?:,\w+:|\}|$)""")
_RUN_KEY = re.compile(r"(?!.*(hydra|_global_))[A-Za-z_][\w.-]*(@[\w.-]+)?")
_HARMLESS_HYDRA_OVERRIDE = re.compile(
    r"hydra\.(run\.dir|sweep\.dir|mode|verbose|job\.name|sweeper\.[\w.+]+)=.*"
    r"|hydra\.output_subdir=null"
    r"|hydra/launcher=(basic|joblib|ray|ray_cluster|slurm|submitit_local|submitit_slurm)"
    r"|hydra/(sweeper|sweeper/sampler|job_logging|hydra_logging)=\w+"
    r"|hydra\.launcher\.[\w.]+=(-?[\d.]+|true|false|null)"
    r"|hydra\.launcher\.(partition|account|qos)=[\w-]+"
)


class Code(NamedTuple):
    """Something that a folder would have run."""

    label: str
    """How a refusal names it."""
    content: str
    """All that decides what it does. This is what is signed."""


def code_in_config(config: Config) -> list[Code]:
    """Return the targets, with their arguments, and the other settings that bring code in."""
    config = withhold_secrets(config)
    code = list(_code_in_node(config, ""))
    values = dict(leaves(config))
    for key in sorted(unresolved_keys(config)):
        allowed = ["secret", "oc.env"] if key in _HUB_TOKEN_KEYS else ["secret"]
        if not set(_RESOLVER.findall(values[key])).issubset(allowed):
            # The whole section is signed, since it says where the value goes.
            section = config.get(key.partition(".")[0], config)
            code.append(Code(f"{key}={values[key]}", _describe(section)))
    return code


def code_in_base(config: Config, base_folder: Path) -> list[Code]:
    """Return the files in a run's `base/` that transformers would obey under this config."""
    keys = [key for key, value in leaves(config) if value and key.endswith(".trust_remote_code")]
    files = sorted([*base_folder.rglob("*.py"), *base_folder.rglob("*config.json")])
    if not (keys and files):
        return []
    digests = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return [Code(f"the files in base/, under {keys[0]}", repr(digests))]


def code_in_overrides(launch: Launch) -> list[Code]:
    """Return the overrides that Hydra, composing them again, could act on."""
    overrides = map(str, launch.overrides)
    return [Code(override, override) for override in overrides if not _is_harmless(override)]


def places_of(launch: Launch) -> list[Code]:
    """Return where a launch's modules and options are looked for, if it says."""
    flags = sorted((name, value) for name, value in launch.flags.items() if value)
    if not (launch.cwd or flags):
        return []
    places = [str(value) for _, value in flags] or [launch.cwd]
    return [Code(f"the files in {', '.join(places)}", repr([launch.cwd, flags]))]


def _code_in_node(node: Any, key: str) -> Iterator[Code]:
    prefix = f"{key}." if key else ""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    for name, value in node.items():
        if _brings_code(str(name), value):
            yield Code(f"{prefix}{name}={value}", _describe(node))
        yield from _code_in_node(value, f"{prefix}{name}")


def _brings_code(name: str, value: Any) -> bool:
    if value is None:
        return False
    if name == "_target_":
        return not _SHIPPED_TARGET.fullmatch(str(value))
    if name == "weights_only":
        return value is not True
    if name.endswith("_implementation"):  # `org/name` is a kernel on the hub
        return "/" in str(value)
    if name == "uri":  # a tracker's client sends the user's credentials to its server
        return str(value).strip().lower().startswith("http")
    return name in _KEYS_THAT_LOAD_CODE and value is not False


def _describe(node: Any) -> str:
    """Null counts as absent, as it does wherever configs are compared."""
    return repr(sorted((key, repr(value)) for key, value in leaves(node) if value is not None))


def _is_harmless(override: str) -> bool:
    setting = override.lstrip("+~")
    key, _, value = setting.partition("=")
    if not set(_RESOLVER.findall(value)).issubset(_HARMLESS_RESOLVERS):
        return False
    targets = _TARGET_IN_OVERRIDE.findall(setting)
    if len(targets) < setting.count("_target_"):
        return False
    for target in ",".join(targets).split(","):
        if target and not _SHIPPED_TARGET.fullmatch(target):
            return False
    if not _RUN_KEY.fullmatch(key):
        return _HARMLESS_HYDRA_OVERRIDE.fullmatch(setting) is not None
    # An option's name is a path, which must not lead out of its group's folder.
    may_choose_option = "." not in key.partition("@")[0] and key not in ("init_from", "seed")
    return not (may_choose_option and (".." in value or "${" in value))
