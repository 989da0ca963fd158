"""``python -m sb3_delayed.experiments`` is the ``sb3-delayed`` command."""

from sb3_delayed.experiments.cli import main

raise SystemExit(main())
