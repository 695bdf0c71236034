"""The process entry point of the `sqlcbir` command."""

import gc


def run_cli() -> None:
    """Configure the garbage collector and run the command line."""
    # Importing numba creates several 100,000 objects that live until exit. Garbage collection passes over them, during
    # the import and again at exit, would take a quarter of a search's time.
    gc.set_threshold(500_000)
    from sqlcbir.cli.main import main

    try:
        # On Windows, click would otherwise expand the glob of --exclude or --prefer to the matching file names.
        main(windows_expand_args=False)
    finally:
        gc.freeze()


if __name__ == "__main__":
    run_cli()
