"""Imports run one way, lazy and function-level imports included."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

from cw_core.locations import APP_ROOT

# A package may import from its own layer only as `SIBLING_IMPORTS` allows, and from all below it.
LAYERS = [
    {"app", "pages", "cw_core.cli", "cw_core.__main__"},
    {"cw_core.launcher", "cw_core.training", "cw_core.report"},
    {"cw_core.experiments", "cw_core.evaluation"},
    {"cw_core.attacks", "cw_core.baselines", "cw_core.defences", "cw_core.models"},
    {"cw_core.data"},
    {"cw_core.engine"},
    {"cw_core.display"},
    {"cw_core.errors", "cw_core.files", "cw_core.locations", "cw_core.size_policy"},
]
SIBLING_IMPORTS = {
    ("app", "pages"),
    ("cw_core.attacks", "cw_core.baselines"),
    ("cw_core.__main__", "cw_core.cli"),
    ("cw_core.files", "cw_core.errors"),
    ("cw_core.models", "cw_core.defences"),
    ("cw_core.experiments", "cw_core.evaluation"),
    ("cw_core.evaluation", "cw_core.experiments"),
}
LAYER_INDEX = {package: index for index, layer in enumerate(LAYERS) for package in layer}


def parse_modules():
    files = [
        APP_ROOT / "app.py",
        *APP_ROOT.glob("pages/**/*.py"),
        *APP_ROOT.glob("cw_core/**/*.py"),
    ]
    names = (".".join(file.relative_to(APP_ROOT).with_suffix("").parts) for file in files)
    return {
        name.removesuffix(".__init__"): ast.parse(file.read_bytes())
        for name, file in zip(names, files, strict=True)
    }


MODULES = parse_modules()


def list_imports(module):
    """Yield each imported name, fully qualified."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_dependencies(module):
    """Return the project's modules that `module` imports."""
    candidates = (n if n in MODULES else n.rpartition(".")[0] for n in list_imports(module))
    return {name for name in candidates if name in MODULES}


def get_package(module):
    return ".".join(module.split(".")[: 2 if module.startswith("cw_core") else 1])


def test_each_layer_imports_only_those_below_it():
    for module in MODULES.keys() - {"cw_core"}:
        for dependency in list_dependencies(module):
            importer, imported = get_package(module), get_package(dependency)
            if imported == "cw_core":  # the public names, which only the top layer may use
                assert LAYER_INDEX[importer] == 0, f"{module} imports cw_core"
            elif importer != imported and (importer, imported) not in SIBLING_IMPORTS:
                assert LAYER_INDEX[importer] < LAYER_INDEX[imported], (module, dependency)


def test_there_is_no_import_cycle():
    graph = {module: list_dependencies(module) for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_interfaces_import_streamlit_or_plotly():
    for module in MODULES:
        if get_package(module) not in LAYERS[0] | {"cw_core.launcher"}:
            libraries = {name.partition(".")[0] for name in list_imports(module)}
            assert not libraries & {"streamlit", "plotly", "benchmarks"}, module


def test_reports_run_no_attack():
    entry_points = {"attack", "baseline", "robustness", "run_solver", "prepare_task"}
    for module in MODULES:
        if get_package(module) == "cw_core.report":
            names = {
                name.rpartition(".")[2] for name in list_imports(module) if name not in MODULES
            }
            assert not names & entry_points, module


def test_public_type_names_are_unique():
    modules_by_name = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.TypeAlias):
                name = node.name if isinstance(node, ast.ClassDef) else node.name.id
                modules_by_name[name].append(module)
    # Each solver has its own, in the same role.
    per_solver_names = {"State", "Schedule", "Step"}
    assert not {
        name: modules
        for name, modules in modules_by_name.items()
        if len(modules) > 1 and not name.startswith("_") and name not in per_solver_names
    }


def test_the_engine_needs_only_torch_numpy_and_safetensors():
    absent = "streamlit plotly matplotlib PIL scipy torchvision tqdm huggingface_hub sympy"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from cw_core import attack, load_model, load_samples\n"
        "import benchmarks.libraries\n"
        "assert attack(load_model('mnist'), load_samples('mnist')[0][:1], 3).success"
    )
    subprocess.run([sys.executable, "-c", code], cwd=APP_ROOT, check=True)
