"""Run Python config files, with imports that make inheritance safe.

Each file runs with an `__import__` of its own. Config files that it imports are run for this load alone and
never stay in `sys.modules`, so one config's edits cannot reach the next. Ordinary code is imported as usual,
so that its classes keep the import path under which they are saved.
"""

import ast
import builtins
import contextlib
import copy
import functools
import importlib
import importlib.util
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import Container
from omegaconf.errors import OmegaConfBaseException

from libai.config.names import ConfigImportError
from libai.config.nodes import as_config, describe, nearest
from libai.config.object_state import CONFIG_MODULE
from libai.config.sources import SourceFile, Sources, running
from libai.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds configs/ inside this package; a checkout has it beside libai/.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"

_serial = itertools.count()


def run_config_file(path: Path) -> dict[str, Any]:
    """The top-level names of a config file."""
    path = Path(os.path.abspath(path))
    return vars(_Load(running() or Sources(path)).run(path))


class _Load:
    """One call of `LazyConfig.load`, and what its absolute imports share."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.shared: dict[Path, ModuleType] = {}
        self.copies: dict[int, Any] = {}
        self.running: list[Path] = []

    def run(self, path: Path) -> ModuleType:
        if path in self.running:
            chain = " -> ".join(map(str, [*self.running, path]))
            raise ConfigImportError(f"Config files import each other in a circle: {chain}")
        # The leading underscores tell `import_path` that nothing defined here can be imported.
        module = ModuleType(f"{CONFIG_MODULE}{next(_serial)}__")
        module.__file__ = str(path)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": functools.partial(self._import, path)}
        text = self.sources.files.setdefault(path, SourceFile(self.sources.text(path))).text
        code = _compile(path, text, filename=_name_in_tracebacks(path, text))
        self.running.append(path)
        sys.modules[module.__name__] = module  # dataclasses look their module up.
        try:
            exec(code, vars(module))
        except (OmegaConfBaseException, ConfigImportError) as error:
            lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
            kind = ConfigImportError if isinstance(error, ConfigImportError) else ConfigError
            message = describe(error) if isinstance(error, OmegaConfBaseException) else error
            raise kind(f"{path}, line {lines[-1]}: {message}") from None
        finally:
            self.running.pop()
            del sys.modules[module.__name__]
        return module

    def _import(
        self,
        importer: Path,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = None,
        level: int = 0,
    ) -> ModuleType:
        if level:
            return self._relative(importer, name, fromlist or (), level)
        top = name.partition(".")[0]
        if top == "configs":
            module = self._from_configs(importer, name)
            return module if fromlist else self._from_configs(importer, top)
        if fromlist and (source := self._config_named(importer, name)):
            return self._once(source)
        children = {child: self._config_named(importer, f"{name}.{child}") for child in fromlist or ()}
        inherited = {child: self._once(file) for child, file in children.items() if file}
        ordinary = [child for child in children if child not in inherited]
        # With no names at all, __import__ would return the top package.
        module = builtins.__import__(name, globals, locals, ordinary or (["__name__"] if fromlist else []))
        return self._view(module, inherited) if fromlist else module

    def _config_named(self, importer: Path, name: str) -> Path | None:
        """The file behind an absolute import, if that is a config and not ordinary code."""
        file = self.sources.imported(importer, name) or _users_source(name)
        return self._remember(importer, name, file) if file and self._is_config(file) else None

    def _remember(self, importer: Path, name: str, file: Path) -> Path:
        self.sources.files[importer].imports[name] = str(file)
        return file

    def _parse(self, path: Path) -> ast.Module:
        _compile(
            path, text := self.sources.text(path)
        )  # refuses a tree so deep that Python would crash on it
        return _compile(path, text, ast.PyCF_ONLY_AST)

    def _is_config(self, path: Path) -> bool:
        """Whether a file is a config rather than code: it inherits from configs, or it defines nothing."""
        if path.name == "__init__.py":
            return False
        tree = self._parse(path)
        imported = [node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom)]
        return any("configs" in name.split(".") for name in imported) or not _definitions(tree)

    def _once(self, path: Path) -> ModuleType:
        if path not in self.shared:
            self.shared[path] = self.run(path)
        return self.shared[path]

    def _view(self, module: ModuleType, inherited: dict[str, ModuleType]) -> ModuleType:
        """An ordinary module, with the configs in it replaced by this load's own copies."""
        found = {k: v for k, v in getattr(module, "__dict__", {}).items() if issubclass(type(v), Container)}
        if not found and not inherited:
            return module
        view = ModuleType(module.__name__)
        vars(view).update({**vars(module), **copy.deepcopy(found, self.copies), **inherited})
        return view

    def _relative(self, importer: Path, name: str, fromlist: Sequence[str], level: int) -> ModuleType:
        base = Path(os.path.normpath(importer.parent.joinpath(*[".."] * (level - 1), *name.split("."))))
        file = Path(f"{base}.py") if name else base / "__init__.py"
        is_file = self.sources.is_file
        if not is_file(file):
            file = base / "__init__.py"
        if is_file(file):
            wants_code = file.name == "__init__.py" or set(fromlist) <= _definitions(self._parse(file))
            # What this import once ran as a config file is run again, even if it could be imported today.
            statement = f"{'.' * level}{name} import {', '.join(fromlist)}"
            wants_code = wants_code and not self.sources.imported(importer, statement)
            if wants_code and not self._is_config(file) and (dotted := _importable_as(file)):
                return self._import(importer, dotted, fromlist=fromlist)
            module = _with_configs(self.run(self._remember(importer, statement, file)))
        elif self.sources.is_dir(base):
            module = ModuleType(name)
        else:
            shipped = SHIPPED.joinpath(*name.split(".")).with_suffix(".py").is_file()
            hint = (
                f" For the one that ships with LiBai, write `from configs.{name} import ...`."
                if shipped
                else ""
            )
            raise ConfigImportError(f"There is no file {base}.py to import.{hint}")
        for child in fromlist:
            if child != "*" and not hasattr(module, child):
                if not is_file(base / f"{child}.py"):
                    raise _no_such_name(file if is_file(file) else base, child, module)
                setattr(module, child, _with_configs(self.run(base / f"{child}.py")))
        return module

    def _from_configs(self, importer: Path, name: str) -> ModuleType:
        """`configs.a.b`, from the first folder called configs that has it; LiBai's own comes last."""
        if file := self.sources.imported(importer, name):
            return _with_configs(self._once(file))
        roots = [folder for folder in importer.parents if folder.name == "configs"]
        roots += [Path(os.path.abspath(entry), "configs") for entry in [*sys.path, "."]]
        roots = [root for root in roots if root != SHIPPED] + [SHIPPED]
        if importer.is_relative_to(SHIPPED):
            roots = [SHIPPED]
        bases = [root.joinpath(*name.split(".")[1:]) for root in roots]
        for base in bases if "." in name else ():
            file = Path(f"{base}.py")
            # A user's configs/x.py may inherit from LiBai's file of the same name.
            if file.is_file() and file != importer:
                if file.is_relative_to(SHIPPED) or self._is_config(file) or _users_source(name) != file:
                    return _with_configs(self._once(self._remember(importer, name, file)))
                return self._view(importlib.import_module(name), {})
        known = any(each.startswith(f"{name}.") for each in self.sources.files[importer].imports)
        if not known and not any(base.is_dir() for base in bases):
            shipped = (
                ".".join(file.relative_to(SHIPPED).with_suffix("").parts) for file in SHIPPED.rglob("*.py")
            )
            close = nearest(name.partition(".")[2], shipped)
            raise ConfigImportError(f"There is no config {name}. The nearest in LiBai is configs.{close}.")

        def child(attribute: str) -> ModuleType:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return self._from_configs(importer, f"{name}.{attribute}")

        package = ModuleType(name)
        vars(package)["__getattr__"] = child
        return package


def _with_configs(module: ModuleType) -> ModuleType:
    vars(module).update({k: as_config(v) for k, v in vars(module).items() if not k.startswith("__")})
    return module


def _no_such_name(place: Path, name: str, module: ModuleType) -> ConfigImportError:
    close = nearest(name, (each for each in vars(module) if not each.startswith("_")))
    return ConfigImportError(f"{place} defines no {name}." + (f" The nearest is {close}." if close else ""))


def _compile(path: Path, text: str, flags: int = 0, filename: str | None = None) -> Any:
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    try:
        source = text.encode(errors="surrogateescape")  # Given bytes, Python follows a coding line.
        return compile(source, filename or str(path), "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}: {error.msg}\n    {(error.text or '').strip()}"
        ) from None
    except (RecursionError, MemoryError):  # the second is how Python's parser reports its own stack's limit
        raise ConfigError(
            f"{path} has an expression that is nested too deeply for Python. Split it."
        ) from None


def _name_in_tracebacks(path: Path, text: str) -> str:
    """A saved copy of a file that has changed since gets a name of its own, so that its own lines are shown."""
    with contextlib.suppress(ConfigError):
        if Sources(path).text(path) == text:
            return str(path)
    name = f"{path} (saved copy)"
    linecache.cache[name] = len(text), None, [f"{line}\n" for line in text.split("\n")], name
    return name


def _definitions(tree: ast.AST) -> set[str]:
    return {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _users_source(name: str) -> Path | None:
    """The file behind an absolute import, unless it belongs to Python, LiBai or an installed library."""
    top = name.partition(".")[0]
    if top == "libai" or top in sys.stdlib_module_names:
        return None
    try:
        # find_spec imports a name's parents, which must not happen to a plain module.
        for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
            spec = importlib.util.find_spec(prefix)
            if spec is None or (prefix != name and spec.submodule_search_locations is None):
                return None
            if spec.origin and {"site-packages", "dist-packages"} & set(Path(spec.origin).parts):
                return None
    except ValueError:  # A loaded module without a spec, such as __main__.
        return None
    return (
        Path(os.path.abspath(spec.origin)) if spec and spec.origin and spec.origin.endswith(".py") else None
    )


def _importable_as(file: Path) -> str | None:
    """The name under which an ordinary import finds `file`."""
    for root in (Path(os.path.abspath(entry)) for entry in sys.path):
        if file.is_relative_to(root):
            parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
            if parts and all(map(str.isidentifier, parts)) and _users_source(".".join(parts)) == file:
                return ".".join(parts)
    return None
