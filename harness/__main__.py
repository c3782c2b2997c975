"""`python -m harness` starts here."""

from harness.cli.main import console

if __name__ == "__main__":
    console()
