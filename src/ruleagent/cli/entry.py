"""Where the process starts. On a small file, `inspect` and `apply` spend nearly all their time importing."""

import gc
import sys

import ruleagent


class _PandasBlocker:
    """An import hook that makes pandas look as if it were not installed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def main() -> None:
    """Imports and runs the `ruleagent` command line."""
    # Imports make many objects and no garbage, so collecting among them, now or at exit, is waste.
    gc.disable()
    try:
        from ruleagent.cli.main import app

        if sys.argv[1:2] in (["inspect"], ["apply"]) and "--help" not in sys.argv:
            _import_without_pandas(sys.argv[1])
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted.\n")
        sys.exit(130)
    gc.freeze()
    gc.enable()
    app(prog_name="ruleagent")


def _import_without_pandas(function: str) -> None:
    """Imports an API function without pandas, which Arrow's first array would load though no frame comes."""
    import pyarrow

    sys.meta_path.insert(0, blocker := _PandasBlocker())
    pyarrow.array([])
    sys.meta_path.remove(blocker)
    getattr(ruleagent, function)
