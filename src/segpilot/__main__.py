from segpilot.cli import main

raise SystemExit(main())
