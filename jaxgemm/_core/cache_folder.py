"""Where built programs and tuning records are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder, which need not exist yet."""
    return Path(os.environ.get("JAXGEMM_CACHE_DIR") or platformdirs.user_cache_path("jaxgemm"))
