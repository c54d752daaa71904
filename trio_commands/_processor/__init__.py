"""The processor. `docs/architecture.md` says how these modules fit together."""
