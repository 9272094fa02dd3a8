"""Fills a folder with a project that has a bug, and the wheel it needs. Any web server serves it.

Run it with the Python that sandboxes have, /usr/bin/python3, for which the wheel is compiled.
"""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

PROJECT = {
    ".gitignore": "__pycache__/\n",
    "requirements.txt": "fastsum==1.0\n",
    "stats.py": """import fastsum


def mean(values):
    return fastsum.total(values) // len(values)
""",
    "test_stats.py": """import unittest

from stats import mean


class Mean(unittest.TestCase):
    def test_fraction(self):
        self.assertEqual(mean([1, 2]), 1.5)
""",
}

EXTENSION = """#include <Python.h>

static PyObject *total(PyObject *module, PyObject *list) {
    double sum = 0;
    for (Py_ssize_t at = 0; at < PyList_Size(list); at++) {
        sum += PyFloat_AsDouble(PyList_GetItem(list, at));
    }
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(sum);
}

static PyMethodDef methods[] = {{"total", total, METH_O}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fastsum", NULL, -1, methods};

PyMODINIT_FUNC PyInit_fastsum(void) { return PyModule_Create(&module); }
"""


def make_repository(work: Path, bare: Path) -> None:
    for name, text in PROJECT.items():
        (work / name).write_text(text)
    git = ["git", "-c", "user.name=Example", "-c", "user.email=example@example.org"]
    for arguments in (
        ["init", "-q", "-b", "main"],
        ["add", *PROJECT],
        ["commit", "-q", "--no-gpg-sign", "-m", "Add the mean"],
        ["clone", "-q", "--bare", ".", str(bare)],
        ["-C", str(bare), "update-server-info"],
    ):
        subprocess.run([*git, *arguments], cwd=work, check=True)


def make_wheel(work: Path, wheels: Path) -> None:
    headers, library = sysconfig.get_path("include"), work / "fastsum.so"
    compiler = ["gcc", "-shared", "-fPIC", "-I", headers, "-x", "c", "-", "-o", str(library)]
    subprocess.run(compiler, input=EXTENSION, text=True, check=True)
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    tag = f"{python}-{python}-{sysconfig.get_platform().replace('-', '_')}"
    metadata = {
        "METADATA": "Metadata-Version: 2.1\nName: fastsum\nVersion: 1.0\n",
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "RECORD": "fastsum.so,,\n",
    }
    wheels.mkdir(parents=True)
    with zipfile.ZipFile(wheels / f"fastsum-1.0-{tag}.whl", "w") as wheel:
        wheel.write(library, library.name)
        for name, text in metadata.items():
            wheel.writestr(f"fastsum-1.0.dist-info/{name}", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    with tempfile.TemporaryDirectory() as work:
        make_wheel(Path(work), folder / "wheels")
        make_repository(Path(work), folder / "project.git")


if __name__ == "__main__":
    main()
