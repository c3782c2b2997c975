"""Read option files as people save them."""

from __future__ import annotations

from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.limits import check_yaml
from harness.errors import InputError

MAX_BYTES = 4 * 2**20


class YamlFolder(FileConfigSource):
    """Hydra's folder of YAML files, except that errors name the file, a byte-order mark doesn't
    hide the `# @package` line, and an experiment is global even without that line."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        path = Path(self.path, name)
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        try:
            if not path.is_file():
                raise ValueError("is not an ordinary file")
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"is past the limit of {MAX_BYTES >> 20} MiB")
            text = path.read_text(encoding="utf-8-sig")
            if not text.strip():
                raise ValueError("is empty")
            check_yaml(text)
            config, header = OmegaConf.create(text), self._get_header_dict(text)
        except UnicodeDecodeError as error:
            raise InputError(path, "is not UTF-8 text. Save it as UTF-8") from error
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            line = text.splitlines()[mark.line : mark.line + 1] if mark else []
            cause = (
                "YAML is indented with spaces, not tabs" if "\t" in "".join(line) else error.problem
            )
            raise InputError(path, f"line {mark.line + 1 if mark else '?'}: {cause}") from error
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(path, str(error).partition("\n")[0]) from error
        if name.startswith("experiment/") and not header["package"]:
            header["package"] = "_global_"
        return ConfigResult(
            provider=self.provider, path=f"yaml://{self.path}", config=config, header=header
        )
