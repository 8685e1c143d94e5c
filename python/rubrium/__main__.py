"""The installed `rubrium` command: it tells the binary where torch is, and then becomes it."""

import os
import sys

from ._command import Error, locate


def main() -> None:
    try:
        binary, environment = locate()
    except Error as error:
        sys.exit(f"error: {error}")
    os.execve(binary, ["rubrium", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
