"""`python -m training.run` is `rollbook train`."""

import sys

from training.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
