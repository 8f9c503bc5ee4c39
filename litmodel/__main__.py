"""`python -m litmodel` is the `litmodel` command."""

from litmodel.cli import main

raise SystemExit(main())
