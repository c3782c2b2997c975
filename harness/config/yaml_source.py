"""Hydra reads option files through this source, which takes them as people's editors save them."""

from __future__ import annotations

from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.limits import check_yaml
from harness.errors import InputError

MAX_MEBIBYTES = 4


class YamlFolder(FileConfigSource):
    """A folder of YAML files on Hydra's search path, written `yaml://FOLDER`.

    It differs from Hydra's `file://` in that errors name the file, a byte-order mark doesn't hide
    the `# @package` line, and an experiment is global even without that line.
    """

    @staticmethod
    def scheme() -> str:
        """Return the prefix that selects this source in a search path."""
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        """Read and parse one file, such as `scheduler/noam`."""
        name = self._normalize_file_name(config_path)
        path = Path(self.path, name)
        text = self.read_text(config_path)
        try:
            check_yaml(text)
            config = OmegaConf.create(text)
            header = self._get_header_dict(text)
        except yaml.MarkedYAMLError as error:
            raise InputError(path, _describe_syntax_error(error, text)) from error
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(path, str(error).partition("\n")[0]) from error
        if name.startswith("experiment/") and not header["package"]:
            header["package"] = "_global_"
        return ConfigResult(
            provider=self.provider, path=f"yaml://{self.path}", config=config, header=header
        )

    def read_text(self, config_path: str) -> str:
        """Return the text of one file. One that is empty, huge or not UTF-8 is refused."""
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        try:
            if not path.is_file():
                raise InputError(path, "is not an ordinary file")
            if path.stat().st_size > MAX_MEBIBYTES * 2**20:
                raise InputError(path, f"is past the limit of {MAX_MEBIBYTES} MiB")
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(path, "is not UTF-8 text. Save it as UTF-8") from error
        except OSError as error:
            raise InputError(path, str(error).partition("\n")[0]) from error
        if not text.strip():
            raise InputError(path, "is empty")
        return text


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    if not error.problem_mark:
        return f"line ?: {error.problem}"
    index = error.problem_mark.line
    lines = text.splitlines()
    if index < len(lines) and "\t" in lines[index]:
        return f"line {index + 1}: YAML is indented with spaces, not tabs"
    return f"line {index + 1}: {error.problem}"
