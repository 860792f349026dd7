"""Work that Numba would do in a job's first step, and that these kernels have no use for.

These override Numba's internals, kept in one place.
"""

from typing import Any

from numba.core import caching, ccallback, codegen, compiler
from numba.core.runtime import rtsys


class _InlinedLibrary(codegen.JITCodeLibrary):
    """A helper needs no optimizing or machine code of its own, since every kernel inlines it."""

    def _optimize_final_module(self) -> None:
        """Left to the kernel."""

    def _finalize_final_module(self) -> None:
        # Numba still looks up the module's variables, so the engine gets a copy that needs no code.
        for_callers: Any = self._final_module  # type: ignore[has-type]
        self._final_module = self._for_engine = for_callers.clone()
        for function in self._for_engine.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = for_callers


class InlinedCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *rest: Any) -> None:
        library = _InlinedLibrary(target_context.codegen(), "helper")
        super().__init__(typing_context, target_context, library, *rest)


class _LeanCache(caching.FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Without first importing all that a compilation would need, which includes SciPy."""
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)


class CFunc(ccallback.CFunc):
    def enable_caching(self) -> None:
        self._cache = _LeanCache(self.__wrapped__)
