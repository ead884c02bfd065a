"""Package metadata comes from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {extra.partition(">")[0]: [extra] for extra in settings["extras"].split()}
extras["serve"] = settings["serve_requirements"].split()
development = settings["dev_requirements"].split() + [one for extra in extras.values() for one in extra]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"].split(),
    author=settings["author"],
    license=settings["license"],
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["fsdpqlora*"], exclude=["fsdpqlora.simulation", "fsdpqlora.testing"]),
    install_requires=settings["requirements"].split(),
    extras_require=extras | {"dev": development},
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["fsdpqlora=fsdpqlora._modidx:d"],
    },
)
