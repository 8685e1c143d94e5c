"""The installed `rubrium` command. Only Python knows where torch is, so it tells the binary, and then becomes it."""

import os
import sys
from importlib.metadata import distribution, requires
from pathlib import Path


def main() -> None:
    torch = distribution("torch")
    [wanted] = requires("rubrium") or []
    # Any other libtorch would fail on a missing symbol, or worse, wouldn't fail.
    if wanted != f"torch=={torch.version.partition('+')[0]}":
        sys.exit(f"error: Rubrium needs {wanted}, but {sys.prefix} has {torch.version}; give it its own environment")
    folders = [str(torch.locate_file("torch/lib")), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.environ.setdefault("RUBRIUM_PYTHON", sys.executable)
    os.execv(Path(__file__).parent / "bin" / "rubrium", ["rubrium", *sys.argv[1:]])


if __name__ == "__main__":
    main()
