"""Where the package changes TVM's own functions."""
