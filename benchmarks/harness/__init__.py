"""How every benchmark here times a contestant and checks its results."""
