"""The compiler's two graphs: a front end's ops, and the layers that they become."""
