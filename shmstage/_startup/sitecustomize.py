"""Runs as each Python below `shmstage run` starts, and calls shmstage.torch.enable() once that one has imported torch.

Pythons of other environments and versions run it too. So it imports nothing of shmstage's, and uses no new syntax.
"""

import os
import sys


class _EnableAfterTorch:
    """An import hook. It lets the other finders find torch, and adds a step to its loader."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        others = [one for one in sys.meta_path if not isinstance(one, type(self)) and hasattr(one, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_enable(module: "sys.ModuleType") -> None:  # type: ignore[name-defined]
            execute(module)
            self.enable()

        spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec

    def enable(self) -> None:
        if self in sys.meta_path:  # type: ignore[comparison-overlap]
            sys.meta_path.remove(self)  # type: ignore[arg-type]
        from shmstage._torch.takeover import enable

        enable()  # it takes its options from the environment


def _start() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    if os.environ.get("SHMSTAGE_RUN_PREFIX") == os.path.realpath(sys.prefix):
        hook = _EnableAfterTorch()
        sys.meta_path.insert(0, hook)  # type: ignore[arg-type]
        if "torch" in sys.modules:  # by a .pth file
            hook.enable()
    # Hands over to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
