"""Entry point for `python -m ripieno`."""

from ripieno.cli import main

if __name__ == "__main__":
    main()
