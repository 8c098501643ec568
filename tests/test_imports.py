"""The source's structure, read with `ast`. docs/internals/README.md explains these rules."""

import ast
import graphlib
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package may import only packages in later rows, so two in one row never import each other.
LAYERS = [
    ["cli"],
    ["bench"],
    ["cluster"],
    ["router", "worker"],
    ["prefill", "decode"],
    ["engine"],
    ["transfer"],
    ["models"],
    ["cache"],
    ["kernels"],
    ["core", "proto"],
]
LAYER_OF = {package: row for row, packages in enumerate(LAYERS) for package in packages}
# Importing these must not import torch, directly or through another of our modules.
TORCH_FREE = [
    "bench.load",
    "bench.replay",
    "cli",
    "core",
    "engine.cost",
    "engine.planning",
    "engine.scheduler",
    "models.spec",
    "proto",
    "router",
    "transfer.span",
]


def module_name(path):
    """Return the name by which a source file is imported."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["kvspan", *parts]).removesuffix(".__init__")


SOURCES = {module_name(path): path for name in LAYER_OF for path in ROOT.glob(f"{name}/**/*.py")}
TREES = {module: ast.parse(path.read_bytes()) for module, path in SOURCES.items()}


def walk_import_time(node):
    """Like `ast.walk`, but skip function bodies and `if TYPE_CHECKING:` blocks."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return
    yield node
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    for child in children:
        yield from walk_import_time(child)


def imported_names(nodes, package):
    """Yield the absolute dotted name of everything that the import statements in `nodes` name."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def with_parents(name):
    """Return `a.b.c`, `a.b` and `a` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def read_imports(walk):
    """Map each module to the modules of ours, and the top-level libraries, that it imports."""
    graph = {}
    for module, path in SOURCES.items():
        package = module_name(path.with_name("__init__.py"))
        graph[module] = set()
        for name in imported_names(walk(TREES[module]), package):
            candidates = with_parents(name)
            ours = [candidate for candidate in candidates if candidate in SOURCES]
            graph[module].add(ours[0] if ours else candidates[-1])
    return graph


ALL_IMPORTS = read_imports(ast.walk)
IMPORT_TIME_IMPORTS = read_imports(walk_import_time)
EDGES = sorted(
    (importer, imported)
    for importer, names in ALL_IMPORTS.items()
    for imported in names
    if imported in SOURCES and imported != importer
)


def modules_under(package):
    return [module for module in sorted(SOURCES) if f"kvspan.{package}" in with_parents(module)]


def find_cycle(edges):
    """Return a cycle in which each name imports the next, or an empty list."""
    sorter = graphlib.TopologicalSorter()
    for importer, imported in edges:
        sorter.add(imported, importer)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def find_import_chain(module, library):
    """Return the imports by which importing `module` loads `library`, or an empty list."""
    chains = [[module]]
    seen = {module}
    for chain in chains:
        last = chain[-1]
        if last == library:
            return chain
        # Importing a module also runs the __init__.py of each package above it.
        loaded = IMPORT_TIME_IMPORTS.get(last, set()) | set(with_parents(last))
        chains.extend([*chain, name] for name in sorted(loaded - seen))
        seen |= loaded
    return []


def test_every_package_has_a_layer():
    folders = {path.parent.name for path in ROOT.glob("[!.]*/*.py")}
    assert folders - {"examples", "tests"} == set(LAYER_OF)


def test_packages_import_only_lower_layers():
    violations = []
    for importer, imported in EDGES:
        upper = importer.split(".")[1]
        lower = imported.split(".")[1]
        if upper != lower and LAYER_OF[upper] >= LAYER_OF[lower]:
            violations.append(f"{importer} imports {imported}")
    assert violations == []


def test_no_module_imports_the_root_package():
    """The root package re-exports names from every layer, so it would get around their order."""
    assert [module for module, names in ALL_IMPORTS.items() if "kvspan" in names] == []


@pytest.mark.parametrize("package", LAYER_OF)
def test_the_parts_of_a_package_form_no_cycle(package):
    """A part is a sub-package or a module that lies directly in the package."""
    members = set(modules_under(package))
    edges = []
    for importer, imported in EDGES:
        if importer in members and imported in members:
            importer_part = ".".join(importer.split(".")[:3])
            imported_part = ".".join(imported.split(".")[:3])
            if importer_part != imported_part:
                edges.append((importer_part, imported_part))
    assert find_cycle(edges) == []


def test_modules_form_no_cycle():
    assert find_cycle(EDGES) == []


@pytest.mark.parametrize("package", TORCH_FREE)
def test_importing_a_torch_free_package_loads_no_torch(package):
    modules = modules_under(package)
    assert modules
    for module in modules:
        assert find_import_chain(module, "torch") == []


def test_only_the_cluster_package_imports_ray():
    importers = {module for module, names in ALL_IMPORTS.items() if "ray" in names}
    assert importers - set(modules_under("cluster")) == set()


@pytest.mark.parametrize("package", [name for name in LAYER_OF if name != "cluster"])
def test_importing_a_package_loads_no_ray(package):
    """Ray reads the variables that keep it off the internet on import, so it must load late."""
    for module in modules_under(package):
        assert find_import_chain(module, "ray") == []


def test_only_the_connector_imports_vllm_and_only_vllm_imports_the_connector():
    connector = "kvspan.prefill.vllm.connector"
    assert [module for module, names in ALL_IMPORTS.items() if "vllm" in names] == [connector]
    assert [module for module, names in ALL_IMPORTS.items() if connector in names] == []


def test_no_public_class_name_is_defined_twice():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        if "_pb2" in module:  # generated by protoc
            continue
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_nothing_imports_a_test_module():
    paths = sorted(ROOT.glob("tests/**/*.py"))
    test_modules = {path.stem for path in paths if path.stem.startswith("test_")}
    violations = []
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        for name in imported_names(nodes, module_name(path.parent)):
            if test_modules.intersection(name.split(".")):
                violations.append(f"{path.relative_to(ROOT)} imports {name}")
    assert violations == []
