"""Every Triton kernel of the product, found in its modules, so that a check can tell which ones it has missed."""

import importlib
import pkgutil
import types

from triton.runtime import KernelInterface

from latentserve.kernels import cuda


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def every_kernel():
    """The names, such as `attention.merge`, of the Triton functions that no other one calls."""
    names = [module.name for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.") if not module.ispkg]
    return kernels_in(map(importlib.import_module, names))


def kernels_in(modules):
    functions = {function for module in modules for function in triton_functions(vars(module).values())}
    called = {other for function in functions for other in called_by(function)}
    return set(map(name_of, functions - called))


def called_by(function):
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    within = [vars(module).get(name) for module in named if isinstance(module, types.ModuleType) for name in names]
    return triton_functions(named + within)


def triton_functions(values):
    return [value.fn for value in values if isinstance(value, KernelInterface)]
