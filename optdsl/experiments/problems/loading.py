"""Create a problem from a built-in name, from `FILE.py:NAME` or from a Python object."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from optdsl.arrays.lookup import load_adapter
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.problems.corpus import read_corpus
from optdsl.experiments.problems.surface_problem import SurfaceProblem
from optdsl.experiments.problems.surfaces import SURFACES
from optdsl.experiments.protocol import describe_exception
from optdsl.experiments.training import call_with_seed, seed_libraries

PROBLEM_NAMES = (*SURFACES, "digits", "text")
_MODULE_NAME = "_optdsl_problem"
# With the seed of a run, a random target network would equal that run's initial model.
_FILE_SEED, _CONSTRUCTOR_SEED = 2**31 + 1, 2**31 + 2


def get_problem_path(reference: str) -> Path | None:
    """Return the file of `FILE.py:NAME`, or None if `reference` does not name a Python file."""
    paths = (reference.rpartition(":")[0], reference)
    return next((Path(path) for path in paths if path.endswith(".py")), None)


def load_problem(
    source: Any, step_count: int | None = None, noise: float = 0, text_path: Path | None = None
) -> Problem:
    """`source` is a name, `FILE.py:NAME`, a definition, or a class or function that returns one."""
    if not isinstance(source, str):
        return Problem(_instantiate_definition(source), step_count)
    if path := get_problem_path(source):
        name = source.rpartition(":")[2] if not source.endswith(".py") else ""
        return Problem(_instantiate_definition(_load_member(path, name)), step_count)
    if source in SURFACES:
        return SurfaceProblem(SURFACES[source], step_count, noise)
    if source != "digits" and not text_path:
        message = f"there is no built-in problem `{source}`"
        raise make_unknown_name_error(message, source, [*SURFACES, "digits"])
    corpus = read_corpus(text_path) if text_path else None
    # If MLX is missing, raise `Error` before these imports raise `ImportError`.
    load_adapter("mlx")
    from optdsl.experiments.problems.digits import DigitsTask
    from optdsl.experiments.problems.text import TextTask

    return Problem(TextTask(corpus) if corpus else DigitsTask(), step_count)


def _instantiate_definition(source: Any) -> Any:
    if not isinstance(source, type) and (hasattr(source, "build_model") or not callable(source)):
        return source
    try:
        return call_with_seed(source, _CONSTRUCTOR_SEED)
    except (Exception, SystemExit) as error:
        raise describe_exception(f"`{getattr(source, '__name__', source)}()`", error) from error


def _create_module(path: Path) -> ModuleType:
    """Return an empty module that can import its package and, as a script can, its siblings."""
    packages = list(takewhile(lambda parent: (parent / "__init__.py").is_file(), path.parents))
    for directory in map(str, (path.parents[len(packages)], path.parent)):
        if directory not in sys.path:
            sys.path.insert(0, directory)
    # Unlike an import, this cannot run stale bytecode or replace a module of the same name.
    name = ".".join((*(package.name for package in reversed(packages)), _MODULE_NAME))
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    module.__file__ = str(path)
    return module


def _load_member(path: Path, name: str) -> Any:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read `{path}`: {str(error.strerror).lower()}") from None
    module = _create_module(path.resolve())
    seed_libraries(_FILE_SEED)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise describe_exception(f"`{path}`", error) from error
    if name not in vars(module):
        candidates = [key for key, value in vars(module).items() if hasattr(value, "build_model")]
        message = f"`{path}` does not define `{name}`" if name else f"expected `{path}:NAME`"
        raise make_unknown_name_error(message, name, candidates)
    return vars(module)[name]
