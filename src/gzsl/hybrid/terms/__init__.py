"""Loss terms. `hybrid.terms` can name any module here that defines a `Term` called `Loss`."""
