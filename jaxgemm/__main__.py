import sys

from jaxgemm._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
