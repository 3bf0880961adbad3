"""Object stores and other places that a URL names. fsspec is imported only when one of them is used."""
