"""This package turns overrides and YAML files into a plain dict, and that dict into a `Plan`.

Hydra composes the config, and no object of Hydra's is handed to the layers below.
"""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""The folder of shipped options: inside the package in a wheel, beside it in a checkout."""
