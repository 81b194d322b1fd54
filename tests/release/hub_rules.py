"""The hub's rules on imports, ops and layers, checked on a package's source without importing it."""

import ast
import sys

IMPORTABLE = {*sys.stdlib_module_names, "torch", "triton"}
# kernel-builder checks decorators with these names, whatever they are attributes of.
OP_DECORATORS = {"custom_op", "triton_op", "register_fake", "register_kernel", "register_vmap"}
OP_DECORATORS |= {"register_torch_dispatch"}
OP_DEFINITIONS = {"custom_op", "triton_op", "Library"}
LAYER_FLAGS = {"has_backward", "can_torch_compile"}


def violations(package):
    """List every breach as "file:line: rule"."""
    found = []
    for path in sorted(package.rglob("*.py")):
        name = path.relative_to(package)
        tree = ast.parse(path.read_text(encoding="utf-8"))
        breaches = [*_imports(tree, depth=len(name.parts)), *_ops(tree)]
        if name.parts[0] in ("layers.py", "layers"):
            breaches += _layers(tree)
            if "layers" not in exports(package):
                breaches.append((tree, "layers is missing from __all__"))
        if name.as_posix() == "__init__.py" and not exports(package):
            breaches.append((tree, "__all__ is not a literal list"))
        found += [f"{name}:{getattr(node, 'lineno', 1)}: {rule}" for node, rule in breaches]
    return found


def exports(package):
    return _listed(ast.parse((package / "__init__.py").read_text(encoding="utf-8")))


def _listed(tree):
    """Read `__all__` as the builder does: the strings in a plainly assigned list."""
    for node in tree.body:
        if isinstance(node, ast.Assign) and _name(node.targets[0]) == "__all__" and isinstance(node.value, ast.List):
            return [item.value for item in node.value.elts if isinstance(item, ast.Constant)]
    return []


def _name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _callee(node):
    return _name(node.func) if isinstance(node, ast.Call) else None


def _imported(node):
    """Return the modules that a node imports, with their leading dots."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        modules = [node.module] if node.module else [alias.name for alias in node.names]
        return ["." * node.level + module for module in modules]
    if _callee(node) in ("import_module", "__import__") and node.args and isinstance(node.args[0], ast.Constant):
        return [node.args[0].value]
    return []


def _imports(tree, depth):
    for node in ast.walk(tree):
        for module in _imported(node):
            if module.startswith("." * (depth + 1)):
                yield node, f"imports {module}, from outside the package"
            elif not module.startswith(".") and module.partition(".")[0] not in IMPORTABLE:
                yield node, f"imports {module}"
        if isinstance(node, ast.Try):
            if any(module.lstrip(".") == "_ops" for inner in ast.walk(node) for module in _imported(inner)):
                yield node, "imports _ops inside a try"


def _ops(tree):
    decorators = [decorator for node in ast.walk(tree) for decorator in getattr(node, "decorator_list", [])]
    for node in ast.walk(tree):
        if _callee(node) in OP_DEFINITIONS or (_callee(node) in OP_DECORATORS and node in decorators and node.args):
            if not node.args or _callee(node.args[0]) != "add_op_namespace_prefix":
                yield node, "names an op without add_op_namespace_prefix"


def _layers(tree):
    for layer in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        if layer.name not in _listed(tree):
            yield layer, f"{layer.name} is missing from the layers' __all__"
        if [_name(base) for base in layer.bases] != ["Module"]:
            yield layer, f"{layer.name} does not derive from nn.Module alone"
        if not any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in layer.body):
            yield layer, f"{layer.name} has no forward"
        for node in layer.body:
            if not _allowed_in_layer(node):
                yield node, f"{layer.name} has an extra member"


def _allowed_in_layer(node):
    match node:
        case ast.FunctionDef(name="forward") | ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
            return True
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return _name(target) in LAYER_FLAGS
    return False
