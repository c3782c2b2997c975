"""Everything that touches Hydra's composition. What leaves here is a plain dict."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""The shipped options: inside the package in a wheel, beside it in a checkout."""
