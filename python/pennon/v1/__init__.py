"""The messages that `protoc` generates from `proto/`. `docs/python.md` has the command."""
