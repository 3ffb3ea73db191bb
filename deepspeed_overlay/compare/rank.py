"""The process of one rank: takes the job from a folder, and leaves its result or its error there."""

import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

from . import one_line


def main(folder: Path, rank: int) -> None:
    watcher = threading.Thread(target=_die_with_parent, daemon=True)
    watcher.start()
    try:
        from .training import train  # here, so that a failed import is reported like any other error

        result = train(pickle.loads((folder / "job").read_bytes()), rank, folder / "rendezvous")
    except Exception as error:
        traceback.print_exc()
        (folder / f"rank{rank}.error").write_text(f"{type(error).__name__}: {one_line(error)}", errors="replace")
        os._exit(1)  # an orderly exit can wait for ever on a collective
    draft = folder / f"rank{rank}.draft"
    draft.write_bytes(pickle.dumps(result))
    draft.rename(draft.with_suffix(".result"))
    watcher.join()  # a peer may still be in its last collective, so the parent ends us when all have finished


def _die_with_parent() -> None:
    """The parent holds our standard input open for as long as it lives, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
