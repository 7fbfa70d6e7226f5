"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "lpk"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# From the bottom up. Each may import its own layer and those before it.
LAYERS = [
    "_class_names _errors _interrupts _memory _progress _torch _weights",
    "_storage _ranks",
    "_data",
    "_isolation",
    "_tapes",
    "_gradients _checkpoints",
    "_samples _optimizers",
    "_run",
    "_path",
    "_flow _recording",
    "_tracking",
    "_index _load _replay bounds influence losses ntk removal",
    "nas plot integrations",
    "__init__",
    "_cli __main__",
]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "lpk":
            module = node.module.removeprefix("lpk").lstrip(".")
            names = (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (name if name in TREES else module or "__init__" for name in names)


def layer(module):
    [number] = (number for number, names in enumerate(LAYERS) if module.partition(".")[0] in names.split())
    return number


def test_imports_point_downward_and_form_no_cycle():
    graph = {module: set(imports(tree)) for module, tree in TREES.items()}
    assert "_path.accountant" in graph["_tracking.tracker"]
    assert not [(module, used) for module in graph for used in graph[module] if layer(used) > layer(module)]
    graphlib.TopologicalSorter(graph).prepare()


def test_only_one_package_uses_private_names_of_other_code():
    found = []
    for module, tree in TREES.items():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        own |= {node.target.id for node in ast.walk(tree) if isinstance(getattr(node, "target", None), ast.Name)}
        private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                private |= {alias.name for alias in node.names if alias.name.startswith("_")}
        found += [(module, name) for name in private - own if not module.startswith("_torch")]
    assert not found
