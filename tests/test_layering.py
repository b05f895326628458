"""Imports between kerasperf's packages point one way, as docs/architecture.md draws it."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package may import those in later rows. "" is the top level: `__init__.py` and `__main__.py`.
ROWS = [
    [""],
    ["cli"],
    ["tuning"],
    ["runs"],
    ["tasks"],
    ["exports"],
    ["training"],
    ["callbacks"],
    ["optimizers"],
    ["models", "data"],
    ["layers", "distribute", "analysis"],
    ["backend"],
    ["runtime"],
]
ASKING = ("config.backend()", "backend.backend()", "on_tensorflow()")
ROW_OF = {package: number for number, row in enumerate(ROWS) for package in row}


def imported_names(node, parent):
    """The dotted names that a statement, or a call of `import_module`, imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
        return [f"{module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        name = node.args[0]
        start = name.values[0] if isinstance(name, ast.JoinedStr) else name
        return [start.value] if isinstance(start, ast.Constant) else []
    return []


def wrong_imports(path, source):
    """Those of the file at `path`, below the root, whether at its top or inside a function."""
    folders = Path(path).parent.parts
    own = "".join(folders[1:2])
    for node in ast.walk(ast.parse(source)):
        for name in imported_names(node, ".".join(folders)):
            top, package, *_ = [*name.split("."), ""]
            package = package if package in ROW_OF else ""  # such as `from kerasperf import init`
            is_down = ROW_OF[package] > ROW_OF[own]
            if top == "kerasperf" and package != own and not is_down:
                yield f"{path}:{node.lineno} imports {name}"


def test_every_package_has_a_row():
    packages = {path.parent.name for path in ROOT.glob("kerasperf/*/__init__.py")}
    assert packages == set(ROW_OF) - {""}


def test_imports_point_one_way():
    files = {path.relative_to(ROOT): path.read_bytes() for path in ROOT.glob("kerasperf/**/*.py")}
    assert not [wrong for file in files.items() for wrong in wrong_imports(*file)]


def asks_for_the_backend(source):
    """The lines that compare the backend's name with a particular one."""
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node) if isinstance(node, ast.Compare | ast.Call) else ""
        names_one = isinstance(node, ast.Compare) and ("'jax'" in text or "'tensorflow'" in text)
        if (names_one and "backend.name()" in text) or text.endswith(ASKING):
            yield node.lineno


def test_only_the_backend_and_the_layers_ask_which_backend_runs():
    assert list(asks_for_the_backend("backend.name() == 'jax'\nkeras.config.backend()")) == [1, 2]
    assert not [
        f"{path}:{line}"
        for path in ROOT.glob("kerasperf/**/*.py")
        if path.relative_to(ROOT).parts[1] not in ("backend", "layers")
        for line in asks_for_the_backend(path.read_bytes())
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import kerasperf.runs.config",
        "import kerasperf as kp",
        "from kerasperf import models",
        "from kerasperf import init",
        "from kerasperf.distribute import job",
        "from ..training import steps",
        "def late():\n    from kerasperf.cli.main import main",
        "importlib.import_module(f'kerasperf.models.{name}')",
    ],
)
def test_a_wrong_import_is_found(source):
    assert len(list(wrong_imports("kerasperf/layers/planted.py", source))) == 1
