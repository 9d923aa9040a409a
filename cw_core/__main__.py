from cw_core.cli import main

raise SystemExit(main())
