from nanguard._cli import main

raise SystemExit(main())
