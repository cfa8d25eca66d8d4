"""Wrapping a function of another library beside other people's wrappers, and getting past all of them."""

import ast
import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from epautotune.errors import RunError
from epautotune.transports.installed import PACKAGES, package_name

Function = Callable[..., Any]
_REMOVED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by wrapper: what it had replaced


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Function, decorator: Function = lambda same: same) -> Iterator[Function]:
    """Have `around(function, *args, **kwargs)` stand in for a function of a class or module, and yield the wrapper.

    Someone else may wrap it in turn. Then ours stays in place afterwards, and only passes the calls on.
    """
    before, declared, active = vars(owner).get(name), inspect.getattr_static(owner, name), True
    function = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs) if active else function(*args, **kwargs)

    # Not its attributes, by which torch.compile would go straight to the function.
    ours = functools.update_wrapper(decorator(wrapper), function, updated=())
    installed = type(declared)(ours) if isinstance(declared, classmethod | staticmethod) else ours
    setattr(owner, name, installed)
    try:
        yield ours
    finally:
        active, _REMOVED[ours] = False, before
        top = vars(owner).get(name)
        while inspect.isfunction(plain := getattr(top, "__func__", top)) and plain in _REMOVED:
            if (top := _REMOVED.pop(plain)) is None:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, top)


@functools.cache
def pristine(kind: type) -> Any:
    """Return a copy of one of DeepEP's classes as its source defines it, which nobody can have wrapped.

    A wrapper need not tell what it wraps, so the class statement is run again, on the globals of its module.
    """
    packages = tuple(f"{name}." for name in (*PACKAGES, package_name()))
    for base in (base for base in kind.__mro__ if f"{base.__module__}.".startswith(packages)):
        module, defined = sys.modules[base.__module__], dict[str, Any]()
        tree = ast.parse(inspect.getsource(module))
        tree.body = [node for node in tree.body if _defines(node, base.__name__)]
        exec(compile(tree, inspect.getfile(module), "exec"), vars(module), defined)
        if base.__name__ in defined:
            return defined[base.__name__]
    raise RunError(f"{kind.__module__}.{kind.__name__} is not a class of DeepEP. Install DeepSeek's DeepEP.")


def _defines(node: ast.stmt, name: str) -> bool:
    """Tell whether a statement is that of the class, or one that changes how it is compiled."""
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__"
    return isinstance(node, ast.ClassDef) and node.name == name
