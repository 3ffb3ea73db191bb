"""Fine-tunes a pretrained language model through TRL, on stock DeepSpeed and with the fixes, and compares the runs.

Each run is killed between two saves, and resumed. The exit code is 1 if the runs differ in any bit.
"""

import argparse
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .launch import CARDS, SYSTEMS, run_ranks, yield_to_gloo

_SAVES = 8
_EVALUATIONS = 20
_KILLED_AFTER = 4.2  # intervals between saves


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="EleutherAI/pythia-14m", help="a causal language model's name or folder")
    add("--text", type=Path, help="a file of paragraphs, in place of Python's language reference")
    add("--whole-vocabulary", action="store_true", help="keep the model's rows for tokens that the text lacks")
    add("--stage", type=int, choices=(1, 2, 3), default=3, help="of ZeRO")
    add("--steps", type=int, default=2000, help="optimizer steps")
    add("--ranks", type=int, default=2, help="on this machine's GPUs, or else on its CPUs")
    add("--batch", type=int, default=1, help="passages in a rank's micro-batch")
    add("--accumulation", type=int, default=1, help="micro-batches in a step")
    add("--length", type=int, default=128, help="the most tokens in a passage")
    add("--learning-rate", type=float, default=5e-5, help="at its highest")
    add("--memory-budget", default="80%", help="of the run with the fixes, or an empty string for none")
    add("--folder", type=Path, default=Path("build/long-run"), help="a new folder for logs, records and the picture")
    add("--report-only", action="store_true", help="compare and draw the runs that the folder already has")
    args = parser.parse_args()
    if args.steps < 2 * _EVALUATIONS:
        parser.error(f"--steps must be at least {2 * _EVALUATIONS}, to leave room for a kill between two saves")
    if args.report_only != args.folder.exists():
        parser.error(f"{args.folder} {'does not exist' if args.report_only else 'exists, so name another --folder'}")
    return args


def _write_job(args: argparse.Namespace) -> int:
    """Returns the step after which the ranks are to be killed."""
    from .inputs import write_inputs

    args.folder.mkdir(parents=True)
    sizes = write_inputs(args.folder, args.model, args.text, args.length, trim=not args.whole_vocabulary)
    save_steps = args.steps // _SAVES
    job = vars(args) | {"sizes": sizes, "save_steps": save_steps, "eval_steps": args.steps // _EVALUATIONS}
    (args.folder / "job.json").write_text(json.dumps(job, default=str))
    return int(_KILLED_AFTER * save_steps)


def _train(args: argparse.Namespace, system: str, last_step: int) -> None:
    folder = args.folder / system
    folder.mkdir()
    record = folder / "killed-0.jsonl"
    record.touch()

    def is_due() -> bool:
        return f'"step": {last_step},' in record.read_text()

    budget = args.memory_budget if system == "fixed" else None
    for part, should_kill, expected in (("killed", is_due, -signal.SIGKILL), ("resumed", lambda: False, 0)):
        log = folder / f"{part}.log"
        print(f"Training, with its log in {log}.", flush=True)
        command = [f"{__package__}.long_run_rank", args.folder, system, part]
        codes = run_ranks(command, args.ranks, system, log, budget, should_kill)
        if set(codes) != {expected} or not is_due():
            raise SystemExit(f"The ranks ended with {codes}. See {log}.")


def main() -> None:
    args = _arguments()
    if not args.report_only:
        yield_to_gloo()
        last_step = _write_job(args)
        with ThreadPoolExecutor(1 if CARDS else len(SYSTEMS)) as pool:  # Two runs might not fit a GPU at once.
            list(pool.map(lambda system: _train(args, system, last_step), SYSTEMS))
    from .long_run_report import report

    raise SystemExit(0 if report(args.folder) else 1)


if __name__ == "__main__":
    main()
