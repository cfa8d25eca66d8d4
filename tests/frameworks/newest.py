"""Run the frameworks' tests on their newest releases: `python -m tests.frameworks.newest [PYTEST_ARGUMENT ...]`.

Not part of CI, which must not fail because another project has made a release.
"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.frameworks.environments import PINS, folder_of, install

LATEST_PINNED = ("torchtitan-0.4", "megatron-0.21", "nemo")


def install_newest(name):
    """Install the newest release where the tests look for `name`, with the dependency versions that it asks for."""
    options = [word for word in PINS[name] if word.startswith("--")]
    framework, *pinned = (Requirement(word) for word in PINS[name] if word not in options)
    install(folder := folder_of(name), [framework.name, *options])
    (release,) = distributions(path=[str(folder)])
    print(f"{name}: testing {release.name} {release.version} (pinned: {framework})", flush=True)
    asked = {canonicalize_name(item.name): item.specifier for item in map(Requirement, release.requires or ())}
    if pinned:
        install(folder, [f"{item.name}{asked.get(canonicalize_name(item.name), item.specifier)}" for item in pinned])


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["EPAUTOTUNE_TEST_FRAMEWORKS"] = home
        for name in LATEST_PINNED:
            install_newest(name)
        tests, chosen = Path(__file__).with_name("test_real_frameworks.py"), " or ".join(LATEST_PINNED)
        return subprocess.call([sys.executable, "-m", "pytest", tests, "-m", "frameworks", "-k", chosen, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
