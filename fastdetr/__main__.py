from fastdetr.cli import main

raise SystemExit(main())
