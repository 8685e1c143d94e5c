"""What the interpreter is started with. The rest of the package comes on the first line, so nothing is installed."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"Rubrium needs Python 3.10 or later, and {sys.executable} is older")
# A file in the working folder must not stand in for a standard module.
sys.path[:] = filter(None, sys.path)

import json  # noqa: E402
import types  # noqa: E402

sources, setup = json.loads(sys.stdin.buffer.readline())
for name, source in sources:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
module.main(setup)
