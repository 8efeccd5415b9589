import sys

from tinyengine.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
