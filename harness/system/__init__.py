"""What the operating system provides: files, signals, process settings and shell quoting."""
