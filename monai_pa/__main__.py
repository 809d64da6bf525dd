"""The process of the ``monai-pa`` command, which ``python -m monai_pa`` also starts."""

import atexit
import gc
import logging
import os
import sys

from monai_pa.cli import main

GC_THRESHOLD = 50_000  # net allocations between collections


def run_process() -> None:
    """Run the command, with little garbage collection. torch and MONAI create many objects that live until exit.

    Traversing those objects costs 0.3 s during the import, and freeing them over a second. A successful command
    therefore skips the interpreter's teardown, after its threads and exit handlers have finished.
    """
    has_succeeded = False

    @atexit.register  # handlers run in reverse order, so those of the command's libraries precede this one
    def skip_teardown() -> None:
        if has_succeeded:
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    gc.set_threshold(GC_THRESHOLD)
    try:
        main()
    except SystemExit as exit_request:
        has_succeeded = not exit_request.code
        raise


if __name__ == "__main__":
    run_process()
